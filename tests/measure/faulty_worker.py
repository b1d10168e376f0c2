"""Runs the real worker, with a fault planted in each schedule of $PLANTED_FAULTS."""

import ctypes
import json
import os
import time

from autosched.backends.cpu import harness, worker
from autosched.spaces.program import OUTPUT

FAULTS = json.loads(os.environ["PLANTED_FAULTS"])
# No factor is safe: an anchor whose second thread has no core runs 100 times slower itself.
SLOWER_BY_MS = 60_000
build = harness.CpuHarness.executable


def executable(self, schedule):
    fault = next((name for name, knobs in FAULTS.items() if knobs == schedule.knobs), None)
    if fault == "build_error":
        raise RuntimeError("planted")
    built = build(self, schedule)
    run = built.run

    def off_by_a_little():
        run()
        self.output[-1] += 0.01

    if fault == "unwritten":
        built.bind({OUTPUT: self.output.copy()})
    elif fault == "cut":
        time_stages = built.time_stages
        built.time_stages = lambda seconds: time_stages(seconds) + SLOWER_BY_MS
    elif fault:
        built.run = {
            "crash": lambda: ctypes.string_at(0),
            "timeout": lambda: time.sleep(600),
            "wrong": off_by_a_little,
            "run_error": lambda: 1 / 0,
        }[fault]
    return built


harness.CpuHarness.executable = executable
worker.main()
