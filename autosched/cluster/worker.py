"""Runs the Dask worker that offers this machine's devices, and does its tasks."""

import asyncio
import ipaddress
import logging
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from autosched.backends.registry import BACKENDS, backend_of
from autosched.cluster.link import (
    BUILDER,
    CONNECT_S,
    OFFER,
    Address,
    dask_distributed,
    versions,
)
from autosched.devices.host import usable_cores
from autosched.devices.target import Target
from autosched.errors import AutoschedError
from autosched.measure.local import LocalRunner
from autosched.measure.protocol import Action, Request
from autosched.measure.runner import FinalsError
from autosched.system.device_lock import device_lock


class _OpenRunner(NamedTuple):
    runner: LocalRunner
    settings: tuple[int, int]  # The threads and the cold bytes that it was opened with.
    closer: ExitStack


# Both are keyed by the name that `--target` takes.
_targets: dict[str, Target] = {}
_runners: dict[str, _OpenRunner] = {}


def serve(
    address: Address,
    targets: Mapping[str, Target],
    name: str | None,
    host: str,
    say: Callable[[str], None],
) -> None:
    """Serves until it is interrupted, or the scheduler ends. It listens on `host`."""
    _targets.update(targets)
    asyncio.run(_serve(address, name or f"{socket.gethostname()}-{os.getpid()}", host, say))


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
    builders = (backend.remote_builder for backend in BACKENDS.values())
    return any(builder.is_available() for builder in builders if builder)


def build_task(kind: str, source: str, arch: str) -> bytes | None:
    """Returns the machine code of one stage.

    It returns None to leave a failed build to the machine that times it, which gives the cause.
    """
    builder = BACKENDS[kind].remote_builder
    assert builder
    with suppress(AutoschedError):
        return builder.build(source, arch)
    return None


def device_task(
    target: str, settings: tuple[int, int], encoded: Mapping[str, Any], images: Mapping[str, bytes]
) -> dict[str, Any]:
    """Replies to a request, in plain data. `settings` are the threads and the cold bytes."""
    try:
        request = Request.from_dict(encoded)
        with _runner(target, settings) as runner:
            runner.adopt(images)
            if request.action is Action.MEASURE:
                replace(request, action=Action.PREPARE).reply_of(runner)
            return {"result": request.reply_of(runner)}
    except (AutoschedError, OSError) as error:
        return {"error": str(error), "in_finals": isinstance(error, FinalsError)}


@contextmanager
def _runner(name: str, settings: tuple[int, int]) -> Iterator[LocalRunner]:
    threads, cold_bytes = settings
    offered = _targets[name]
    target = replace(offered, machine=replace(offered.machine, threads=threads))
    backend = backend_of(target.machine)
    # Two workers on one machine, or two runs on one cluster, must not time at once.
    with device_lock(backend.lock_name(target)):
        if name in _runners and _runners[name].settings != settings:
            _runners.pop(name).closer.close()
        if name not in _runners:
            closer = ExitStack()
            runner = closer.enter_context(backend.open_runner(target, cold_bytes))
            _runners[name] = _OpenRunner(runner, settings, closer)
        yield _runners[name].runner
