"""Keeps an instruction that has never run out of use, until it passes a check on this machine."""

import hashlib
import logging
import os
import platform
import signal
import subprocess
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from autosched.backends.cpu.dot_instructions import DotInstruction, instructions_of
from autosched.devices.cpu import Cpu
from autosched.devices.host import detect_cpu
from autosched.system.children import start_child
from autosched.system.versions import installed_tvm

_PROBE = "autosched.backends.cpu.instruction_probe"
# Spinning BLAS threads would use up the processor time that the probe allows itself.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}
_MOST_WAIT_S = 300  # The probe ends an endless loop itself, so this is for one that is blocked.

_log = logging.getLogger(__name__)


def is_proven(dot: DotInstruction) -> bool:
    """Tells whether a schedule that was never measured may use the instruction."""
    return dot.has_run or verdicts_here().get(dot, False)


def usable_instructions(
    cpu: Cpu, wanted: Callable[[DotInstruction], bool]
) -> dict[int, DotInstruction]:
    """Returns the CPU's wanted instructions by their numbers, without any that fails here.

    One that cannot be checked here stays, since a record may come from where it passed.
    """
    rows = ((number, dot) for number, dot in instructions_of(cpu).items() if wanted(dot))
    return {number: dot for number, dot in rows if dot.has_run or verdicts_here().get(dot, True)}


@cache
def verdicts_here() -> dict[DotInstruction, bool]:
    """Returns whether each of this CPU's instructions that has never run gives right results."""
    waiting = {n: dot for n, dot in instructions_of(detect_cpu()).items() if not dot.has_run}
    receipt = _receipt(waiting.values())
    if os.access(receipt, os.F_OK):
        return dict.fromkeys(waiting.values(), True)
    verdicts: dict[DotInstruction, bool] = {}
    while waiting:
        # The probe stops at the first that fails, which it may do by crashing.
        passed, cause = _probe(list(waiting))
        verdicts |= {waiting.pop(number): True for number in passed}
        if waiting:
            failed = waiting.pop(next(iter(waiting)))
            verdicts[failed] = False
            _log.warning("%s fails its check on this CPU, and is not used: %s", failed.name, cause)
    if verdicts and all(verdicts.values()):
        with suppress(OSError):  # Without a receipt, the next process only checks again.
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()
    return verdicts


def _receipt(rows: Iterable[DotInstruction]) -> Path:
    """Returns the empty file that says that these rows have passed, with this CPU and software."""
    software = (metadata.version("autosched"), installed_tvm(), platform.release())
    digest = hashlib.sha256(repr((detect_cpu().description, software, *rows)).encode())
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(caches, "autosched", f"instructions-{digest.hexdigest()[:16]}")


def _probe(numbers: list[int]) -> tuple[list[int], str]:
    """Returns the numbers that pass in a process of their own, and why it then ended."""
    with start_child(_PROBE, _ENVIRONMENT) as probe:
        try:
            printed, errors = probe.communicate(" ".join(map(str, numbers)).encode(), _MOST_WAIT_S)
        except subprocess.TimeoutExpired:
            probe.kill()
            printed, errors = probe.communicate()
        finally:
            probe.kill()  # Ctrl-C does not reach it.
    passed = [number for number in numbers if passing_line(number).encode() in printed]
    return passed, _cause(probe.returncode, errors)


def passing_line(number: int) -> str:
    """Returns what the probe prints for a pass. Libraries and site hooks may print beside it."""
    return f"instruction {number} passes"


def _cause(status: int, errors: bytes) -> str:
    if status in (-signal.SIGPROF, -signal.SIGKILL):
        return "it did not finish"
    if status < 0:
        return f"it crashed ({signal.strsignal(-status)})"
    lines = errors.decode(errors="replace").splitlines()
    return lines[-1] if lines else f"it ended with status {status}"
