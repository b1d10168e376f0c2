"""`autosched worker`: offers this machine's devices to a Dask cluster, and does its tasks."""

import asyncio
import ipaddress
import logging
import os
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from autosched.backends.cuda import nvrtc
from autosched.backends.cuda.runner import CudaRunner
from autosched.backends.target import Target, free_gpus, gpu_count, local_target, open_runner
from autosched.cluster.link import (
    BUILDER,
    CONNECT_S,
    OFFER,
    Address,
    dask_distributed,
    versions,
)
from autosched.devices.host import usable_cores
from autosched.errors import AutoschedError
from autosched.measure.local import LocalRunner
from autosched.measure.runner import FinalsError
from autosched.spaces.schedule import Schedule
from autosched.system.device_lock import device_lock
from autosched.workloads.lines import parse_line

_targets: dict[str, Target] = {}
# For each target: the threads and cold bytes that its runner was opened with.
_runners: dict[str, tuple[tuple[int, int], ExitStack, LocalRunner]] = {}


def serve(
    address: Address,
    targets: Sequence[str],
    name: str | None,
    say: Callable[[str], None],
    host: str | None = None,
) -> None:
    """Serves until it is interrupted, or the scheduler ends."""
    host = address.listening_host(host)
    for wanted in targets or ["cpu", *["cuda"] * bool(gpu_count())]:
        for target in _each_device(wanted):
            _targets[target] = local_target(target, None)
    if not _targets:
        raise AutoschedError(
            "other work is using every GPU; wait for it to end, or name a GPU to offer "
            "regardless, as in --target cuda:0"
        )
    asyncio.run(_serve(address, name or f"{socket.gethostname()}-{os.getpid()}", host, say))


def _each_device(target: str) -> list[str]:
    if target == "cuda" and (count := gpu_count()):
        return [f"cuda:{ordinal}" for ordinal in free_gpus(range(count))]
    return [target]


async def _serve(address: Address, name: str, host: str, say: Callable[[str], None]) -> None:
    offer = {
        "versions": versions(),
        "devices": {
            target: {
                "device": t.machine.device.description,
                "cores": t.machine.threads,
                "most_tensor_bytes": t.most_tensor_bytes,
            }
            for target, t in _targets.items()
        },
    }
    builders = usable_cores() if _can_build() else 0
    worker = dask_distributed().Worker(
        address.url,
        name=name,
        host=f"[{host}]" if ":" in host else host,
        security=address.security(),
        nthreads=len(_targets) + builders,
        resources={BUILDER: builders} if builders else None,
        startup_information={OFFER: lambda _: offer},
        memory_limit=0,
        dashboard_address="127.0.0.1:0",
        death_timeout=3 * CONNECT_S,
        silence_logs=logging.CRITICAL,
    )
    try:
        await worker.start()
    except (OSError, RuntimeError) as error:
        raise AutoschedError(
            f"cannot join the scheduler at {address.url}: {error.__cause__ or error}. "
            "Is `dask scheduler` running there?"
        ) from error
    offered = ", ".join(f"{target}: {t.machine}" for target, t in _targets.items())
    is_everywhere = ipaddress.ip_address(host).is_unspecified
    place = f"port {worker.port} of every interface" if is_everywhere else worker.address
    say(f"{name} offers {offered}. It listens on {place}, and runs any code that is sent there.")
    try:
        await worker.finished()
    finally:
        await worker.close(executor_wait=False)
    raise AutoschedError(f"the scheduler at {address.url} is gone")


def _can_build() -> bool:
    with suppress(AutoschedError):
        return bool(nvrtc.toolchain())
    return False


def build_task(source: str, arch: str) -> bytes | None:
    """None leaves it to the machine that times the kernel, which then gives the cause."""
    with suppress(AutoschedError):
        return nvrtc.compile_cubin(source, arch).image
    return None


def device_task(
    target: str,
    settings: tuple[int, int],
    request: Mapping[str, Any],
    cubins: Mapping[str, bytes | None],
) -> dict[str, Any]:
    """Plain data goes in and out. `settings` are the threads and the cold bytes."""
    try:
        with _runner(target, settings) as runner:
            if request["do"] == "limits":
                return {"result": (limits := runner.limits()) and asdict(limits)}
            if isinstance(runner, CudaRunner):
                for digest, image in cubins.items():
                    if image:
                        Path(runner.cubins.folder, f"{digest}.cubin").write_bytes(image)
            workload, schedules = (
                parse_line(request["workload"]),
                [Schedule.of(**s) for s in request["schedules"]],
            )
            if request["do"] == "finals":
                return {"result": runner.finals(workload, schedules, request["seconds"]).as_dict()}
            runner.prepare(workload, schedules)
            return {
                "result": runner.measure(workload, schedules[0], request["best_ratio"]).as_dict()
            }
    except (AutoschedError, OSError) as error:
        return {"error": str(error), "in_finals": isinstance(error, FinalsError)}


@contextmanager
def _runner(target: str, settings: tuple[int, int]) -> Iterator[LocalRunner]:
    place = _targets[target]
    # Two workers on one machine, or two runs on one cluster, must not time at once.
    with device_lock(place.ordinal):
        if target in _runners and _runners[target][0] != settings:
            _runners.pop(target)[1].close()
        if target not in _runners:
            opened, place = (
                ExitStack(),
                replace(place, machine=replace(place.machine, threads=settings[0])),
            )
            _runners[target] = (
                settings,
                opened,
                opened.enter_context(open_runner(place, settings[1])),
            )
        yield _runners[target][2]
