"""Starts child processes that never outlive their parent."""

import ctypes
import os
import resource
import select
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

_PR_SET_PDEATHSIG = 1
_POLL_S = 0.2


def start_child(module: str, environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    """Starts a module with all three streams piped. It must call `die_with_parent` first."""
    search_path = os.pathsep.join(filter(None, sys.path))
    return subprocess.Popen(
        # -P keeps files in the working folder from shadowing libraries.
        [sys.executable, "-P", "-m", module, str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
        env={**os.environ, **environment, "PYTHONPATH": search_path},
        # Ctrl-C must reach the parent alone, or it would pass for a crash of the child.
        start_new_session=True,
    )


@contextmanager
def process_group(
    command: Sequence[str], environment: Mapping[str, str]
) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs another program, which ends with all of its children however this process ends."""
    with subprocess.Popen(
        [sys.executable, "-P", __file__, *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env={**os.environ, **environment},
        start_new_session=True,
    ) as leader:
        try:
            yield leader
        finally:
            with suppress(ProcessLookupError):
                os.killpg(leader.pid, signal.SIGKILL)


def _lead_group(command: Sequence[str]) -> None:
    """Runs the command, and kills the group once the parent's end of standard input closes."""
    program = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    while program.poll() is None:
        if select.select([sys.stdin], [], [], _POLL_S)[0]:
            os.killpg(0, signal.SIGKILL)
    sys.exit(program.returncode)


def end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def die_with_parent() -> None:
    """Makes a child of `start_child` end with its parent, which may already be gone."""
    end_with_parent()
    if os.getppid() != int(sys.argv[1]):
        sys.exit("the parent process is gone")


def open_replies() -> TextIO:
    """Begins a child of `start_child`, and returns the stream on which it answers its parent."""
    die_with_parent()
    # A crash in a compiler or a kernel is routine, and must not leave a core file of gigabytes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Libraries print, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return replies


if __name__ == "__main__":
    _lead_group(sys.argv[1:])
