"""Holds what both sides of a cluster share: Dask itself, TLS, and the versions that must agree."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from autosched.backends.registry import current_versions
from autosched.errors import AutoschedError, InputError

OFFER = "autosched"  # The key of a worker's offer, in what the scheduler knows of it.
BUILDER = "builder"  # The Dask resource of a worker that can build for other machines.
CONNECT_S = 10
_SCHEDULER_PORT = 8786  # Dask's default.


@dataclass(frozen=True)
class Address:
    scheduler: str
    ca_file: Path | None = None
    cert: Path | None = None
    key: Path | None = None  # May be left out if `cert` holds it.

    def __post_init__(self) -> None:
        files = [file for file in (self.ca_file, self.cert, self.key) if file]
        if files and not (self.ca_file and self.cert):
            raise InputError("TLS needs both --tls-ca-file and --tls-cert")
        for file in files:
            if not file.is_file():
                raise InputError(f"there is no TLS file {file}")
        if files and self.scheduler.startswith("tcp://"):
            raise InputError(f"{self.scheduler} is not encrypted; with TLS files, write tls://")

    @property
    def url(self) -> str:
        url = self.scheduler
        if "://" not in url:
            protocol = "tls" if self.cert else "tcp"
            url = f"{protocol}://{url}"
        has_port = url.rpartition(":")[2].isdigit()
        return url if has_port else f"{url}:{_SCHEDULER_PORT}"

    def listening_host(self, wanted: str | None) -> str:
        """Returns the address of `wanted`, or else of the interface that reaches the scheduler."""
        try:
            if wanted is not None:
                return _local_address(wanted.strip("[]"), 0, socket.socket.bind)
            scheduler = urlsplit(self.url)
            return _local_address(
                scheduler.hostname or "", scheduler.port or 0, socket.socket.connect
            )
        except (OSError, ValueError) as error:
            if wanted is not None:
                raise InputError(
                    f"cannot listen on --host {wanted!r}: {error}; give an address of this machine"
                ) from None
            raise AutoschedError(f"cannot join the scheduler at {self.url}: {error}") from None

    def security(self) -> Any:
        """Returns Dask's TLS settings, or None to leave TLS to Dask's own configuration."""
        if not self.cert:
            return None
        files = {"cert": str(self.cert), "key": self.key and str(self.key)}
        roles = {
            f"tls_{role}_{part}": file
            for role in ("client", "worker")
            for part, file in files.items()
        }
        return dask_distributed().Security(
            require_encryption=True, tls_ca_file=str(self.ca_file), **roles
        )


def _local_address(host: str, port: int, attach: Callable[[socket.socket, Any], None]) -> str:
    """Returns a socket's own address once it is bound or connected. UDP sends nothing for that."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        attach(probe, address)
        return str(probe.getsockname()[0])


def dask_distributed() -> Any:
    try:
        import dask
        import distributed
    except ImportError:
        raise AutoschedError("a cluster needs Dask; run pip install 'autosched[cluster]'") from None
    # Its profiler samples every thread, which would disturb the timing.
    dask.config.set({"distributed.worker.profile.enabled": False})
    return distributed


def versions() -> dict[str, Any]:
    """Returns the versions that must agree, since only times of the same code are comparable."""
    return {"protocol": 1, "TVM": version("apache-tvm"), **current_versions()}
