"""Puts each of a cluster's matching devices behind the same interface as a local one."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import lru_cache
from typing import Any

from autosched.backends.registry import backend_of, spaces_for
from autosched.cluster.client import PATIENCE_S, ClusterClient, Offer
from autosched.cluster.link import BUILDER, dask_distributed
from autosched.cluster.worker import build_task, device_task
from autosched.devices.limits import Limits
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError
from autosched.measure.protocol import Action, Request
from autosched.measure.records import Trial, Verdict
from autosched.measure.runner import FinalsError
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import space_of
from autosched.workloads.base import Workload

_POLL_S = 1.0
_FETCH_S = 60
_KEPT_WORKLOADS = 256


class ClusterPool:
    is_alone = False
    patience_s: float = PATIENCE_S

    def __init__(self, cluster: ClusterClient, machine: Machine, cold_bytes: int) -> None:
        self.machine = machine
        self._cluster = cluster
        self._settings = (machine.threads, cold_bytes)
        self._spaces = lru_cache(_KEPT_WORKLOADS)(lambda workload: spaces_for(workload, machine))
        self._builds: dict[tuple[Workload, Schedule], dict[str, Any]] = {}

    def runners(self) -> Mapping[str, "_RemoteRunner"]:
        return {
            f"{offer.name} ({offer.target} at {offer.worker})": _RemoteRunner(self, offer)
            for offer in self._cluster.offers()
            if offer.device.key == self.machine.device.key and offer.cores >= self.machine.threads
        }

    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        """Starts the builds on any worker, for a back end that can build away from its device."""
        device = self.machine.device
        builder = backend_of(self.machine).remote_builder
        # A sketch is lowered where it is timed, since TVM may refuse it.
        if not (builder and self._cluster.builders) or self._spaces(workload)[0].needs_measuring:
            return
        for schedule in schedules:
            space = space_of(schedule, self._spaces(workload))
            assert space
            self._builds[workload, schedule] = {
                name: self._cluster.client.submit(
                    build_task,
                    device.kind,
                    source,
                    device.arch,
                    resources={BUILDER: 1},
                    workers=self._cluster.builders,
                    pure=False,
                )
                for name, source in builder.sources(space.program(schedule)).items()
            }

    def limits(self) -> Limits | None:
        with suppress(AutoschedError):
            for runner in self.runners().values():
                return runner.limits()
        return None

    def built(self, workload: Workload, schedule: Schedule) -> dict[str, bytes]:
        """Returns the machine code that the builders made for a schedule.

        Whatever a lost builder leaves out is built where it is timed.
        """
        images = {}
        builders = set(self._cluster.builders)
        for digest, future in self._builds.pop((workload, schedule), {}).items():
            with suppress(AutoschedError):
                if image := self._result(future, builders):
                    images[digest] = image
        return images

    def ask(
        self,
        offer: Offer,
        request: Request,
        images: Mapping[str, bytes] | None = None,
    ) -> Any:
        arguments = offer.target, self._settings, request.as_dict(), dict(images or {})
        try:
            future = self._cluster.client.submit(
                device_task, *arguments, workers=[offer.worker], pure=False
            )
        except Exception as error:  # A client that is closing raises a bare one.
            raise AutoschedError("the scheduler does not take its work") from error
        reply = self._result(future, {offer.worker})
        if "error" in reply:
            failure = FinalsError if reply["in_finals"] else AutoschedError
            raise failure(reply["error"])
        return reply["result"]

    def _result(self, future: Any, workers: set[str]) -> Any:
        """Returns a task's result, and waits for it only while all of `workers` are there."""
        # Dask's own waiting fails when a result arrives just as its timeout ends.
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        try:
            while workers <= {offer.worker for offer in self._cluster.offers()}:
                if done.wait(_POLL_S):
                    return future.result(_FETCH_S)
        except (dask_distributed().KilledWorker, CancelledError, OSError, RuntimeError) as error:
            raise AutoschedError(f"its work was lost ({type(error).__name__})") from error
        finally:
            future.release()
        raise AutoschedError("it left the cluster")


class _RemoteRunner:
    origin = "measured"

    def __init__(self, pool: ClusterPool, offer: Offer) -> None:
        self.machine = pool.machine
        self.offer = offer
        self._pool = pool

    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        self._pool.prepare(workload, schedules)

    def measure(self, workload: Workload, schedule: Schedule, best_ratio: float | None) -> Trial:
        request = Request(Action.MEASURE, workload, [schedule], best_ratio=best_ratio)
        images = self._pool.built(workload, schedule)
        return Trial.from_dict(self._pool.ask(self.offer, request, images))

    def limits(self) -> Limits | None:
        found = self._pool.ask(self.offer, Request(Action.LIMITS))
        return Limits(**found) if found else None

    def finals(self, workload: Workload, finalists: Sequence[Schedule], seconds: float) -> Verdict:
        request = Request(Action.FINALS, workload, finalists, seconds=seconds)
        return Verdict.from_dict(self._pool.ask(self.offer, request))
