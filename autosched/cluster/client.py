"""Finds which devices a cluster offers now, and which of them a run is for."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from autosched.backends.base import Backend
from autosched.cluster.link import (
    BUILDER,
    CONNECT_S,
    OFFER,
    Address,
    dask_distributed,
    versions,
)
from autosched.devices.described import find_device
from autosched.devices.host import detect_cpu
from autosched.devices.machine import Device, Machine, device_of
from autosched.devices.target import Target
from autosched.errors import AutoschedError, InputError

PATIENCE_S = 120  # How long to wait for a worker to join.
_REFRESH_S = 0.5
_SILENT_S = 60  # With no heartbeat for this long, a worker counts as lost.
# Dask's loggers are silenced, since their failures are reported here.
_NOISY_LOGGERS = ("distributed", "distributed.client", "tornado.application")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Offer:
    worker: str  # Its address.
    name: str
    target: str
    device: Device
    cores: int
    most_tensor_bytes: int


class ClusterClient:
    def __init__(self, address: Address) -> None:
        self._address = address
        distributed = dask_distributed()
        for noisy in _NOISY_LOGGERS:
            logging.getLogger(noisy).setLevel(logging.CRITICAL)
        try:
            self.client = distributed.Client(
                address.url, timeout=CONNECT_S, security=address.security(), set_as_default=False
            )
        except (OSError, ValueError, TypeError) as error:
            raise AutoschedError(
                f"cannot reach the scheduler at {address.url}: {error.__cause__ or error}. "
                "Start it with `dask scheduler`"
            ) from error
        self._identity = self.client.scheduler_info()["id"]
        self._lock = threading.Lock()
        self._asked = 0.0
        self._offers: list[Offer] = []
        # Each worker's last heartbeat, by the scheduler's clock and by ours.
        self._heard: dict[str, tuple[float, float]] = {}
        self._refused: dict[str, str] = {}
        self.builders: list[str] = []

    def close(self) -> None:
        self.client.close(timeout=CONNECT_S)

    def offers(self) -> list[Offer]:
        with self._lock:
            if time.monotonic() - self._asked > _REFRESH_S:
                self._refresh()
            return self._offers

    def _refresh(self) -> None:
        workers = {
            address: worker
            for address, worker in self._workers().items()
            if self._is_heard(address, worker) and self._is_accepted(address, worker)
        }
        self._offers = [
            Offer(
                worker=address,
                name=str(worker["name"]),
                target=target,
                device=device_of(offered["device"]),
                cores=offered["cores"],
                most_tensor_bytes=offered["most_tensor_bytes"],
            )
            for address, worker in sorted(workers.items())
            for target, offered in worker[OFFER]["devices"].items()
        ]
        self.builders = [
            address for address, worker in workers.items() if worker["resources"].get(BUILDER)
        ]
        self._asked = time.monotonic()

    def choose(
        self, backend: Backend, device: str | None, threads: int | None, say: Callable[[str], None]
    ) -> Target:
        """Returns the machine that `--device` and `--threads` mean here. It waits for a worker."""
        backend.check_threads(threads)
        kind = backend.kind
        give_up = time.monotonic() + PATIENCE_S
        wanted = device or kind
        if threads:
            wanted += f" with {threads} cores"
        offers = self._matching(kind, device, threads)
        if not offers and not self._refused:
            say(
                f"Waiting for a worker that offers {wanted}; run there: "
                f"autosched worker {self._address.url}"
            )
            while not (offers or self._refused) and time.monotonic() < give_up:
                time.sleep(_REFRESH_S)
                offers = self._matching(kind, device, threads)
        if not offers:
            refused = "".join(f"; {why}" for why in self._refused.values())
            raise AutoschedError(f"no worker at {self._address.url} offers {wanted}{refused}")
        fewest_cores = min(offer.cores for offer in offers)
        machine = Machine(offers[0].device, threads or fewest_cores)  # type: ignore[type-var]
        return Target(machine, most_tensor_bytes=min(offer.most_tensor_bytes for offer in offers))

    def _matching(self, kind: str, name: str | None, threads: int | None) -> list[Offer]:
        offers = [o for o in self.offers() if o.device.kind == kind and o.cores >= (threads or 0)]
        devices = list({o.device.key: o.device for o in offers}.values())
        if name and devices:
            devices = [find_device(name, devices)]
        elif len(devices) > 1 and detect_cpu().key in {device.key for device in devices}:
            devices = [detect_cpu()]
        elif len(devices) > 1:
            choices = ", ".join(repr(f"{device.name} ({device.arch})") for device in devices)
            raise InputError(
                f"the cluster offers several devices; choose one of {choices} with --device"
            )
        return [o for o in offers if o.device.key == devices[0].key]

    def _workers(self) -> Mapping[str, Any]:
        client = self.client
        try:
            if client.status == "running":
                found = client.sync(
                    client.scheduler.identity, n_workers=-1, callback_timeout=CONNECT_S
                )
                if found["id"] == self._identity:
                    return dict(found["workers"])
        except (OSError, RuntimeError, AttributeError):  # The last is Dask's, while it reconnects.
            pass
        raise AutoschedError(
            f"lost the scheduler at {self._address.url}. Finished trials are kept: start it and "
            "its workers again, and the same command resumes"
        )

    def _is_heard(self, address: str, worker: Mapping[str, Any]) -> bool:
        last_seen = worker["last_seen"]
        if address not in self._heard or self._heard[address][0] != last_seen:
            self._heard[address] = last_seen, time.monotonic()
        _, heard_at = self._heard[address]
        return worker["status"] == "running" and time.monotonic() - heard_at < _SILENT_S

    def _is_accepted(self, address: str, worker: Mapping[str, Any]) -> bool:
        if OFFER not in worker:
            return False
        ours, theirs = versions(), worker[OFFER]["versions"]
        if ours != theirs and address not in self._refused:
            parts = sorted(
                part for part in ours.keys() | theirs.keys() if ours.get(part) != theirs.get(part)
            )
            differences = ", ".join(
                f"{part} {theirs.get(part)} there and {ours.get(part)} here" for part in parts
            )
            self._refused[address] = (
                f"refused the worker {worker['name']}: {differences}; install the same versions"
            )
            _log.warning("%s", self._refused[address])
        return ours == theirs
