import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from autosched.system import locks
from autosched.system.device_lock import device_lock
from tests.support import ROOT

_HOLDER = """
import sys
from autosched.system.device_lock import device_lock
with device_lock("cpu"):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def holder(tmp_path, monkeypatch):
    """Starts a process that holds the CPU's lock, in a temporary folder of its own."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(locks, "_LOOK_FOR_STOPPED_S", 0.05)
    with subprocess.Popen(
        [sys.executable, "-c", _HOLDER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": str(ROOT)},
    ) as process:
        process.stdout.readline()
        yield process
        process.kill()


def is_free():
    lock = Path(f"autosched-{os.getuid()}-cpu.lock")
    with locks.file_lock(lock, deadline=time.monotonic() + 0.3) as granted:
        return granted


def test_a_running_holder_keeps_its_lock(holder):
    assert not is_free()


def test_a_stopped_holder_loses_its_lock_to_one_process_only(holder, caplog):
    holder.send_signal(signal.SIGSTOP)
    with device_lock("cpu"):
        assert f"process {holder.pid} is stopped" in caplog.text
        assert not is_free()
    assert is_free()
