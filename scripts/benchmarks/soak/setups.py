"""The jobs that the soak runs. A seed chooses one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Setup:
    name: str
    replicas: int
    ranks: int = 1
    hosts: int = 1
    buildings: int = 0
    spares: int = 0
    data: str = "batches"  # or "stream", or "loader"
    between_buildings: str | None = None  # a compression, or "diloco"
    audit_every: int | None = None
    snapshot_every: int | None = None
    large: bool = False  # so that replicas on different hosts share the writing of checkpoints
    loop: str = "plain"  # or "map", or "trainer"

    def flags(self, host: int, port: int) -> list[str]:
        flags: dict[str, object] = {
            "replicas": self.replicas,
            "replica-size": self.ranks,
            "spares": self.spares,
        }
        if self.hosts > 1:
            flags |= {"hosts": self.hosts, "host": host, "address": f"127.0.0.1:{port}"}
        if self.buildings:
            flags["buildings"] = self.buildings
        if self.buildings and self.hosts > 1:
            flags["building"] = f"building{self.building_of(host)}"
        if self.loop == "trainer":
            flags["preload"] = "transformers.trainer"
        if self.audit_every:
            flags["min-replicas"] = 3  # it takes three to tell who is wrong
        return [f"--{name}={value}" for name, value in flags.items()]

    def building_of(self, host: int) -> int:
        return host * self.buildings // self.hosts

    @property
    def smallest(self) -> "Setup":
        """The least that must give the same bits."""
        return Setup(
            self.name, self.buildings or 1, self.ranks, buildings=self.buildings, loop=self.loop
        )


SETUPS = (
    Setup("FSDP2", replicas=3, ranks=2, spares=2, snapshot_every=3),
    Setup("hosts and a stream", replicas=3, hosts=3, data="stream"),
    Setup("int8 and a loader", 4, hosts=4, buildings=2, data="loader", between_buildings="int8"),
    Setup("DiLoCo and a stream", 4, buildings=2, data="stream", between_buildings="diloco"),
    # A slot that is caught twice is retired, so wrong gradients use up spares.
    Setup("audits", replicas=4, spares=40, audit_every=5),
    Setup("DiLoCo on hosts", replicas=2, hosts=2, buildings=2, between_buildings="diloco"),
    Setup("shared writing", replicas=3, hosts=3, large=True),
    Setup("neighbours' copies", replicas=1, ranks=2, hosts=3, spares=1),
    Setup("job.map", replicas=3, loop="map"),
    Setup("transformers' Trainer", replicas=2, loop="trainer"),
)


def setup_of(seed: int) -> Setup:
    return SETUPS[seed % len(SETUPS)]
