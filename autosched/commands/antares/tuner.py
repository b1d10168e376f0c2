"""Works through a server's queue in the background, a batch of the heaviest kernels at a time."""

import json
import logging
import pickle
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from autosched.commands.antares.setup import Setup
from autosched.commands.inputs import Submitted
from autosched.db import requests
from autosched.db.connection import Connection
from autosched.db.requests import Queued
from autosched.errors import AutoschedError
from autosched.system.children import start_child
from autosched.workloads.sizes import ceil_div

BATCH_KERNELS = 64

# NNFusion submits a model's kernels one by one, so a batch begins once they have stopped coming.
_QUIET_S = 0.5
_MOST_GATHERING_S = 15
_RETRY_S = 10
_ATTEMPTS_ALONE = 2  # The GPU may have failed the first time, which the second then finds out.
_ENDING_S = 60  # A batch logs its run to MLflow before it ends.

_log = logging.getLogger(__name__)


class Tuner:
    def __init__(self, setup: Setup, run: int, say: Callable[[str], None]) -> None:
        self._setup = setup
        self._run = run
        self._say = say
        self._submitted = threading.Event()
        self._ending = threading.Event()
        self._child: subprocess.Popen[bytes] | None = None
        self._suspects: list[str] = []  # These lines are tuned apart from the others.
        self._failures_alone = Counter[int]()
        self._last_trouble = ""
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._submitted.set()

    def end(self, *, at_once: bool) -> None:
        """Starts no more batches. One that is under way is interrupted, or given time to end."""
        self._ending.set()
        self.wake()
        if not at_once:
            self._thread.join(_ENDING_S)
        if self._child:
            self._child.terminate()
        self._thread.join(_ENDING_S)

    def _work(self) -> None:
        while self._gather():
            try:
                with closing(Connection(self._setup.db, create=False)) as connection:
                    if batch := self._next_batch(connection):
                        self._tune(connection, batch)
                        continue
            except (AutoschedError, OSError) as error:
                self._wait_out(str(error))
            else:
                self._submitted.wait()

    def _gather(self) -> bool:
        """Waits for a pause in the submits, and tells whether the server goes on."""
        give_up = time.monotonic() + _MOST_GATHERING_S
        while self._submitted.is_set() and time.monotonic() < give_up:
            self._submitted.clear()
            if self._ending.wait(_QUIET_S):
                break
        return not self._ending.is_set()

    def _next_batch(self, connection: Connection) -> list[Queued]:
        queue = requests.waiting(connection, self._setup.machine)
        suspects = [queued for queued in queue if queued.line in self._suspects]
        queue = suspects[: ceil_div(len(suspects), 2)] or queue
        return [queued for queued in queue if queued.steps == queue[0].steps][:BATCH_KERNELS]

    def _tune(self, connection: Connection, batch: list[Queued]) -> None:
        reply = self._run_child(batch)
        if not reply or self._ending.is_set():
            self._last_trouble = ""
        elif not reply["suspects"]:
            self._wait_out(reply["error"])
        else:
            _log.warning("a batch failed, and its kernels are tried apart: %s", reply["error"])
            self._suspects = reply["suspects"]
            if len(batch) == 1:
                self._blame(connection, batch[0].kernel, reply["error"])

    def _blame(self, connection: Connection, kernel: int, cause: str) -> None:
        self._failures_alone[kernel] += 1
        if self._failures_alone[kernel] >= _ATTEMPTS_ALONE:
            requests.give_up(connection, self._run, kernel, cause)

    def _wait_out(self, trouble: str) -> None:
        if trouble != self._last_trouble:
            _log.warning("the queue waits, and is tried every %d s: %s", _RETRY_S, trouble)
        self._last_trouble = trouble
        self._ending.wait(_RETRY_S)

    def _run_child(self, batch: list[Queued]) -> dict[str, Any]:
        tune = self._setup.tune
        assert tune
        lines = [queued.line for queued in batch]
        settings = replace(tune.settings, trials=batch[0].steps)
        with start_child("autosched.commands.antares.batch", {}) as child:
            self._child = child
            assert child.stdin and child.stdout and child.stderr
            with suppress(BrokenPipeError), open(child.stdin.fileno(), "wb", closefd=False) as pipe:
                pickle.dump(replace(tune, source=Submitted(lines), settings=settings), pipe)
            for line in child.stderr:
                self._say(line.decode(errors="replace").rstrip())
            reply = child.stdout.read()
        died = {"error": f"the tuner died with status {child.returncode}", "suspects": lines}
        return dict(json.loads(reply)) if reply else died
