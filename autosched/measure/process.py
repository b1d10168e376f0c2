"""Starts one worker process, and talks to it from the parent."""

import json
import os
import select
import signal
import time
from pathlib import Path
from typing import Any

from autosched.measure.records import Outcome
from autosched.system.children import start_child
from autosched.system.spinning import TVM_SPIN

_KEPT_OUTPUT_BYTES = 1000
_LAST_WORDS_CHARACTERS = 300
_READ_BYTES = 65536
_POLL_S = 0.25

# The reference's BLAS threads would spin while a candidate is timed.
WORKER_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", **TVM_SPIN}


class WorkerLostError(Exception):
    def __init__(self, outcome: Outcome, detail: str) -> None:
        super().__init__(detail)
        self.outcome = outcome


class WorkerProcess:
    def __init__(self, module: str) -> None:
        self._process = start_child(module, WORKER_ENVIRONMENT)
        self._output = b""

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def memory_bytes(self) -> int:
        resident_pages = Path(f"/proc/{self._process.pid}/statm").read_text().split()[1]
        return int(resident_pages) * os.sysconf("SC_PAGE_SIZE")

    def send(self, request: dict[str, Any]) -> None:
        assert self._process.stdin
        self._output = b""
        try:
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
        except BrokenPipeError:
            raise self._crash() from None

    def receive(self, seconds: float) -> dict[str, Any]:
        replies, output = self._process.stdout, self._process.stderr
        assert replies and output
        reply = b""
        waited = 0.0
        while not reply.endswith(b"\n"):
            if waited > seconds:
                self.close()
                raise WorkerLostError(Outcome.TIMEOUT, f"no answer within {seconds:.0f} s")
            before = time.monotonic()
            ready, _, _ = select.select([replies, output], [], [], _POLL_S)
            # Time spent suspended by Ctrl-Z is not the candidate's.
            waited += min(time.monotonic() - before, 2 * _POLL_S)
            if output in ready:
                self._output = (self._output + output.read(_READ_BYTES))[-_KEPT_OUTPUT_BYTES:]
            if replies in ready:
                chunk = replies.read(_READ_BYTES)
                if not chunk:
                    raise self._crash()
                reply += chunk
        return dict(json.loads(reply))

    def close(self) -> None:
        self._process.kill()
        with self._process:  # Closes the pipes and reaps the process.
            pass

    def _crash(self) -> WorkerLostError:
        output = self._output + self._process.communicate()[1]
        code = self._process.returncode
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        last_words = " ".join(output.decode(errors="replace").split())[-_LAST_WORDS_CHARACTERS:]
        return WorkerLostError(Outcome.CRASH, f"the worker died ({cause}) {last_words}".strip())
