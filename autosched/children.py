"""Child processes that run one of our modules and never outlive their parent."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping

_PR_SET_PDEATHSIG = 1


def start_child(module: str, environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    """With all three streams piped. The module must call `die_with_parent` first."""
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


def end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def die_with_parent() -> None:
    """For a child of `start_child`, whose parent may already be gone."""
    end_with_parent()
    if os.getppid() != int(sys.argv[1]):
        sys.exit("the parent process is gone")
