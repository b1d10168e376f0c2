"""Tunes with TVM's MetaSchedule, as the baseline for `versus_metaschedule` and `any_operator`.

Its rules, search, cost model and runner are the stock ones. Its builders stay alive, where the
stock ones start again for each batch, and its start-up is left out of its time.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import tvm
from tvm import te, topi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.builder.local_builder import default_export
from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock
from tvm.support.popen_pool import PopenPoolExecutor, StatusKind

from autosched.devices.host import usable_cores
from autosched.measure.reference import random_tensors
from autosched.workloads.conv2d import Conv2d

_CHECKPOINTS = (256, 1024)  # A longer search also leaves its best after this many trials.
_BUILD_TIMEOUT_S = 30


def _build(module: Any, target: Any) -> Any:
    """Builds as the stock builder does, without its slow and needless import of intrinsics."""
    packed = RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)
    return tvm.tirx.build(packed, target)


def _build_and_export(job: tuple[Any, Any]) -> str:
    return str(default_export(_build(*job)))


def _start_up(_: int) -> None:
    """Makes a builder import this module, and so TVM, before the clock runs."""


@derived_object
class LastingBuilder(ms.builder.PyBuilder):
    def __init__(self) -> None:
        self.pool = PopenPoolExecutor(usable_cores(), timeout=_BUILD_TIMEOUT_S)
        list(self.pool.map_with_error_catching(_start_up, range(usable_cores())))

    def build(self, inputs: list[Any]) -> list[Any]:
        jobs = [(given.mod, given.target) for given in inputs]
        outcomes = self.pool.map_with_error_catching(_build_and_export, jobs)
        return [
            ms.builder.BuilderResult(outcome.value, None)
            if outcome.status == StatusKind.COMPLETE
            else ms.builder.BuilderResult(None, f"{outcome.status.name}: {outcome.value}")
            for outcome in outcomes
        ]


@derived_object
class Checkpoints(ms.measure_callback.PyMeasureCallback):
    """Counts the outcomes. At each checkpoint it writes the best kernel, ready to be raced."""

    def __init__(self, conv: Conv2d, target: Any, trials: int, folder: Path) -> None:
        self.conv = conv
        self.target = target
        self.folder = folder
        self.due = [*(count for count in _CHECKPOINTS if count < trials), trials]
        self.outcomes = Counter[str]()
        self.timed: list[tuple[float, Any]] = []
        self.started = time.perf_counter()

    def apply(self, _: Any, task: int, candidates: Any, builds: Any, runs: Any) -> None:
        for candidate, build, run in zip(candidates, builds, runs, strict=True):
            if error := build.error_msg or run.error_msg:
                self.outcomes["timed out" if "timeout" in error.lower() else "failed"] += 1
            else:
                self.outcomes["ok"] += 1
                self.timed.append((mean(map(float, run.run_secs)), candidate.sch))
        if self.due and self.outcomes.total() >= self.due[0]:
            self.write(self.due.pop(0))

    def write(self, checkpoint: int) -> None:
        paused = time.perf_counter()
        _, best = min(self.timed, key=lambda pair: pair[0])
        stem = self.folder / str(checkpoint)
        _build(best.mod, self.target).export_library(str(stem.with_suffix(".so")))
        np.save(stem.with_suffix(".npy"), _packed_weights(self.conv, best))
        record = {
            "trials": self.outcomes.total(),
            "search_s": paused - self.started,
            "timed_out": self.outcomes["timed out"],
            "failed": self.outcomes["failed"],
        }
        stem.with_suffix(".json").write_text(json.dumps(record))
        self.started += time.perf_counter() - paused


def _packed_weights(conv: Conv2d, schedule: Any) -> np.ndarray:
    """Returns the kernel's test weights, in the layout that the schedule chose for them."""
    weights = tvm.runtime.tensor(random_tensors(conv)["weights"])
    for instruction in schedule.trace.insts:
        if instruction.kind.name == "TransformLayout":
            _, index_map = instruction.inputs
            weights = index_map.map_tensor(weights)
    return np.array(weights.numpy())


def stock_target(threads: int) -> Any:
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    return tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": threads})


def tune(conv: Conv2d, threads: int, trials: int, folder: Path) -> None:
    """Leaves N.so, its weights N.npy and its costs N.json, for each checkpoint N."""
    data = te.placeholder(conv.data.shape, name="data")
    weights = te.placeholder(conv.weights.shape, name="weights")
    output = topi.nn.conv2d_nchw(data, weights, conv.stride, conv.padding, dilation=1)
    # A layout-free buffer is one that MetaSchedule may pack ahead of time, untimed.
    function = te.create_prim_func([data, weights, output]).with_attr("layout_free_buffers", [1])
    checkpoints = partial(Checkpoints, conv, stock_target(threads), trials, folder)
    tune_function(function, threads, trials, folder, watchers=[checkpoints])


def tune_function(
    function: Any,
    threads: int,
    trials: int,
    folder: Path,
    seed: int = 0,
    watchers: Sequence[Callable[[], Any]] = (),
) -> float:
    """Leaves MetaSchedule's database in the folder, and returns the seconds of its search."""
    os.environ["TVM_NUM_THREADS"] = str(threads)  # The runner's process reads it.
    import tvm.s_tir.tensor_intrin  # noqa: F401  The search would import it while the clock runs.

    builder = LastingBuilder()
    runner = ms.runner.LocalRunner()
    callbacks = ms.measure_callback.MeasureCallback.create("default")
    started = time.perf_counter()
    ms.tir_integration.tune_tir(
        function,
        stock_target(threads),
        str(folder),
        trials,
        builder=builder,
        runner=runner,
        measure_callbacks=[*callbacks, *(watcher() for watcher in watchers)],
        num_tuning_cores=usable_cores(),
        seed=seed,
    )
    search_s = time.perf_counter() - started
    builder.pool.shutdown()
    runner.pool.shutdown()
    return search_s
