"""What torchrun's variables tell a launcher that is its child."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Torchrun:
    """This launcher's place among torchrun's children."""

    hosts: int
    host: int
    neighbour: int
    address: str

    @classmethod
    def detect(cls, environment: Mapping[str, str]) -> "Torchrun | None":
        if "TORCHELASTIC_RUN_ID" not in environment:
            return None
        hosts = int(environment["WORLD_SIZE"])
        one_machine = int(environment["LOCAL_WORLD_SIZE"]) == hosts
        # torchrun holds its own port, and another job may hold the next. The kernel never hands
        # these out by itself.
        port = 20_000 + int(environment["MASTER_PORT"]) % 9000
        address = f"{'127.0.0.1' if one_machine else environment['MASTER_ADDR']}:{port}"
        return cls(hosts, int(environment["RANK"]), int(environment["LOCAL_RANK"]), address)
