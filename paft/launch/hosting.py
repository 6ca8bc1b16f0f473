"""What ``paft run``'s flags and its scheduler say about the job's hosts."""

import hashlib
import importlib.util
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from paft.control import addresses, sockets
from paft.control.store import EtcdJob
from paft.launch import run_dir, schedulers
from paft.launch.host.devices import visible
from paft.launch.options import LaunchError, Options


@dataclass(frozen=True)
class Hosting:
    hosts: int = 1
    min_hosts: int = 0  # from 1 up, they have no numbers
    host: int | None = None
    neighbour: int = 0
    address: str = ""
    job: str = ""
    run_dir: Path | None = None
    slots: int = 1  # of each host, unless flags give the job another size

    @classmethod
    def from_flags(
        cls,
        hosts: str | None,
        host: int | None,
        address: str | None,
        coordinator: str | None,
        etcd: str | None,
        job: str | None,
        folder: Path | None,
    ) -> "Hosting":
        places = {"--address": address, "--coordinator": coordinator, "--etcd": etcd}
        if len(given := [flag for flag, value in places.items() if value]) > 1:
            raise LaunchError(f"{' and '.join(given)} do not go together; give one of them.")
        least, most = _range(hosts or "1")
        name = job_name(job) if job is not None else ""
        own = cls(most, least, host, 0, address or coordinator or "", name, folder)
        if place := schedulers.under_torchrun(os.environ):
            if hosts is not None or host is not None:
                raise LaunchError(
                    "torchrun numbers the launchers itself; leave out --hosts and --host."
                )
            own = own._as(place, found=bool(given))
        elif host is None and hosts != "1" and (place := schedulers.under_slurm(os.environ)):
            own = own._in_slurm(place, found=bool(given), counted=bool(hosts))
        if etcd:
            if not own.job:
                raise LaunchError("--etcd needs --job NAME, the same on every host.")
            least = own.min_hosts or (1 if own.host is None else 0)
            own = replace(own, min_hosts=least, run_dir=own.run_dir or run_dir.named(own.job))
        own._check(found=bool(own.address or etcd))
        if own.min_hosts or (place and place.job):
            return replace(own, slots=max(1, len(visible()) // (place.sharers if place else 1)))
        return own if own.address or own.hosts > 1 else replace(own, address=Options.address)

    def _as(self, place: schedulers.Numbering, *, found: bool) -> "Hosting":
        address = self.address if found else place.address
        hosts, host = (self.hosts, None) if self.min_hosts else (place.hosts, place.host)
        return replace(self, hosts=hosts, host=host, neighbour=place.neighbour, address=address)

    def _in_slurm(self, place: schedulers.Numbering, *, found: bool, counted: bool) -> "Hosting":
        if counted and not self.min_hosts and self.hosts != place.hosts:
            raise LaunchError(
                f"--hosts is {self.hosts}, but srun has started {place.hosts} tasks; leave it out."
            )
        folder = self.run_dir or run_dir.named(place.job)
        schedulers.share_secret(folder)
        return replace(self._as(place, found=found), job=self.job or place.job, run_dir=folder)

    def _check(self, *, found: bool) -> None:
        if self.min_hosts and self.host is not None:
            raise LaunchError("with --hosts MIN:MAX, paft numbers the hosts; leave out --host.")
        if self.min_hosts and not (found or self.run_dir):
            raise LaunchError(
                "--hosts MIN:MAX needs a way for hosts to meet: --etcd with --job, a --run-dir "
                "that all of them see, or the --address of one."
            )
        if self.hosts > 1 and not self.min_hosts and (self.host is None or not found):
            raise LaunchError(
                "--hosts needs --host, this launcher's number, and --address HOST:PORT of host 0; "
                "or give a range, such as --hosts 2:4."
            )


def job_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,127}", text.strip()):
        raise LaunchError(f"--job takes up to 128 letters, digits and any of _.-, not {text!r}.")
    return text.strip()


def etcd_job(endpoints: str, job: str) -> EtcdJob:
    if not importlib.util.find_spec("etcd3gw"):
        raise LaunchError("--etcd needs etcd3gw; run `pip install etcd3gw`.")
    urls = []
    for endpoint in filter(None, map(str.strip, endpoints.split(","))):
        scheme, _, place = endpoint.rpartition("://")
        if scheme not in ("", "http", "https"):
            raise LaunchError(f"--etcd takes HOST:PORT or https://HOST:PORT, not {endpoint!r}.")
        urls.append(f"{scheme or 'http'}://{addresses.join(*addresses.split(place.rstrip('/')))}")
    if not urls:
        raise LaunchError("--etcd takes HOST:PORT, or several with commas.")
    return EtcdJob(tuple(urls), job_name(job))


def signed(options: Options) -> Options:
    """Give the job in etcd a digest of its settings, arguments and script, without its name."""
    if not options.etcd:
        return options
    script, settings = Path(options.command[0]), msgspec.structs.replace(options.settings, job="")
    text = b"" if options.command[0] == "-m" else script.read_bytes()
    parts = sockets.secret(), settings, options.command[1:], text
    signature = hashlib.sha256(msgspec.json.encode(parts)).hexdigest()
    return replace(options, etcd=msgspec.structs.replace(options.etcd, signature=signature))


def _range(text: str) -> tuple[int, int]:
    """Read ``--hosts`` as the least and the most. The least is 0 for a single number."""
    match = re.fullmatch(r"\s*(?:([0-9]{1,9})\s*:\s*)?([0-9]{1,9})\s*", text)
    if not match or not 1 <= int(match[1] or 1) <= int(match[2]):
        raise LaunchError(
            f"--hosts takes a number from 1 up, or MIN:MAX such as 2:4, not {text!r}."
        )
    return int(match[1] or 0), int(match[2])
