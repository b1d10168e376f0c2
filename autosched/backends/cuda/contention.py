"""Asks NVML what else could change a GPU's times: other work on it, and throttling."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from autosched.backends.cuda.driver import Driver

WORKER = "autosched.backends.cuda.worker"  # A process that runs this module is one of ours.
_BUSY_PERCENT = 25  # A desktop's display stays under this.
# NVML's bits for a slowdown by the hardware, for heat, and for the power supply's brake.
_SLOWDOWNS = 0x08 | 0x20 | 0x40 | 0x80

_log = logging.getLogger(__name__)


def other_work(driver: Driver) -> str | None:
    """Describes the work of others on a GPU that this run has not opened yet."""
    return _ask_nvml(driver, _other_work)


def warn_of_other_work(driver: Driver) -> None:
    if work := other_work(driver):
        _log.warning("other work on cuda:%d will spoil its times: %s", driver.ordinal, work)


def rival(driver: Driver) -> str | None:
    """Describes the work of others on a GPU on which this run has a worker."""
    return _ask_nvml(driver, _rival)


def throttling(driver: Driver) -> str | None:
    return _ask_nvml(driver, _throttling)


def _other_work(nvml: Any, card: Any) -> str | None:
    ours, others = _processes(nvml, card)
    if others:
        return _running(others)
    # A container may hide the processes, and still shows the load.
    load = nvml.nvmlDeviceGetUtilizationRates(card).gpu
    return f"it is {load}% busy" if load >= _BUSY_PERCENT and not ours else None


def _rival(nvml: Any, card: Any) -> str | None:
    ours, others = _processes(nvml, card)
    # In a container NVML gives the host's process ids, so our worker looks like another.
    mistaken_for_others = 0 if ours else 1
    return _running(others) if len(others) > mistaken_for_others else None


def _throttling(nvml: Any, card: Any) -> str | None:
    if nvml.nvmlDeviceGetCurrentClocksEventReasons(card) & _SLOWDOWNS:
        return "its clock is held back by heat or by its power supply"
    return None


def _ask_nvml(driver: Driver, question: Callable[[Any, Any], str | None]) -> str | None:
    try:
        import pynvml as nvml
    except ImportError:
        _warn_once("run pip install nvidia-ml-py")
        return None
    try:
        nvml.nvmlInit()
        card = nvml.nvmlDeviceGetHandleByPciBusId(driver.pci_bus_id)
        with suppress(nvml.NVMLError_NotSupported):
            if nvml.nvmlDeviceGetMigMode(card)[0]:  # The other slices do not share its SMs.
                return None
        return question(nvml, card)
    except nvml.NVMLError as error:
        _warn_once(f"NVML says: {error}")
        return None


@cache
def _warn_once(cause: str) -> None:
    _log.warning("cannot tell whether other work is using the GPU; %s", cause)


def _processes(nvml: Any, card: Any) -> tuple[list[int], list[int]]:
    """Returns the ids of this user's measuring workers, which take turns, and of all others."""
    pids = [process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(card)]
    ours = list(filter(_is_our_worker, pids))
    return ours, [pid for pid in pids if pid not in (*ours, os.getpid())]


def _is_our_worker(pid: int) -> bool:
    command = Path(f"/proc/{pid}/cmdline")
    try:
        return command.stat().st_uid == os.getuid() and WORKER.encode() in command.read_bytes()
    except OSError:
        return False


def _running(pids: list[int]) -> str:
    return f"it runs process {', '.join(map(str, pids))}"


def lock_name(ordinal: int) -> str:
    """Returns a name for the GPU that holds whichever GPUs a process can see."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    is_renumbered = visible[0] and ordinal < len(visible)
    return f"gpu{visible[ordinal] if is_renumbered else ordinal}"
