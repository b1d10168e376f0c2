"""Checks and times what compile has built, so that nothing wrong or slower gets out."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax

from autosched.compile.rewrite import fusion_key
from autosched.db.decisions import recall_decision, record_decision
from autosched.db.lookup import Choice, Lookup
from autosched.errors import AutoschedError
from autosched.measure.build import build_stages
from autosched.measure.library import open_session
from autosched.measure.rig import Rig
from autosched.measure.timing import Timer, interleave, timer_of
from autosched.spaces.program import TOLERANCE
from autosched.workloads.base import Workload
from autosched.workloads.unfused import unfused

_MARGIN = 1.03
_FUSION_S = 0.1


def clearly_slower(samples: Sequence[float], others: Sequence[float]) -> bool:
    """By a margin in the median round, and at all in three rounds out of four."""
    quartile, middle = np.percentile(np.divide(samples, others), [25, 50])
    return bool(quartile > 1 and middle > _MARGIN)


def settle_fusions(workloads: Iterable[Workload], lookup: Lookup) -> None:
    """Times each fused kernel that has no stored answer beside its two parts."""
    store, machine = lookup.store, lookup.machine
    assert store
    races = []
    for workload in workloads:
        if parts := unfused(workload):
            fused = lookup.choose(workload)
            if recall_decision(store, machine, fusion_key(fused)) is None:
                races.append((fused, lookup.choose(parts[0]), lookup.choose(parts[1])))
    for race in races:
        build_stages([choice.space.program(choice.schedule) for choice in race], machine.device)
        rounds = interleave(_fusion_timers(*race), _FUSION_S, least_rounds=9)
        samples = {name: times.sum(axis=1).tolist() for name, times in rounds.items()}
        slower = clearly_slower(samples["fused"], samples["apart"])
        record_decision(store, machine, fusion_key(race[0]), slower, samples)


def _fusion_timers(fused: Choice, product: Choice, tail: Choice) -> dict[str, Timer]:
    rigs = [Rig(choice.space.workload, choice.space.machine) for choice in (fused, product, tail)]
    whole, first, second = (
        rig.executable(choice.schedule)
        for rig, choice in zip(rigs, (fused, product, tail), strict=True)
    )
    second.bind({"x0": rigs[1].output})

    def apart() -> None:
        first.run()
        second.run()

    return {"fused": timer_of(whole.run), "apart": timer_of(apart)}


def random_inputs(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    rng, inputs = np.random.default_rng(0), {}
    for entry in model.graph.input:
        shape = [axis.dim_value for axis in entry.type.tensor_type.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(entry.type.tensor_type.elem_type)
        # Zeros and ones are valid as tokens, indices and masks alike.
        values = rng.standard_normal(shape) if dtype == np.float32 else rng.integers(2, size=shape)
        inputs[entry.name] = np.asarray(values, dtype)
    return inputs


class Reference:
    """ONNX Runtime on the model as the user gave it, and random inputs for both sides."""

    def __init__(self, model: onnx.ModelProto, threads: int) -> None:
        self.inputs = random_inputs(model)
        self._session = open_session(model.SerializeToString(), threads)
        self._names = [entry.name for entry in model.graph.output]
        try:
            self._expected = self.run()
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise AutoschedError(
                f"ONNX Runtime cannot run the model on random inputs, so it cannot be checked; "
                f"pass --no-check ({' '.join(str(error).split())[:300]})"
            ) from error

    def run(self) -> list[np.ndarray]:
        return list(self._session.run(None, self.inputs))

    def check(self, results: Any, tolerance: float = TOLERANCE) -> float:
        """The largest error, relative to the largest value of its output."""
        worst = 0.0
        outputs = [results] if len(self._names) == 1 else list(results)
        for name, output, expected in zip(self._names, outputs, self._expected, strict=True):
            error = relative_error(output.numpy(), expected)
            if not error <= tolerance:
                raise AutoschedError(
                    f"output {name!r} does not match ONNX Runtime: its relative error is "
                    f"{error:.2g}, and {tolerance:g} is allowed. No library was written"
                )
            worst = max(worst, error)
        return worst


def relative_error(result: np.ndarray, expected: np.ndarray) -> float:
    if result.shape != expected.shape:
        return np.inf
    result, expected = result.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(result[~finite], expected[~finite], equal_nan=True):
        return np.inf
    error = np.abs(result[finite] - expected[finite]).max(initial=0)
    return float(error / max(np.abs(expected[finite]).max(initial=0), 1e-30))


class Running:
    """A built model in TVM's virtual machine, with its inputs."""

    def __init__(
        self, executable: Any, inputs: Mapping[str, np.ndarray], device: Any = None
    ) -> None:
        self._executable, self._device = executable, device or tvm.cpu()
        self._inputs = [tvm.runtime.tensor(array, self._device) for array in inputs.values()]
        self._main = relax.VirtualMachine(executable, self._device)["main"]

    def run(self) -> Any:
        results = self._main(*self._inputs)
        self._device.sync()
        return results

    def profiler(self, functions: Iterable[str]) -> "Profiler":
        machine = relax.VirtualMachine(self._executable, self._device)
        return Profiler(machine, self._inputs, functions, self._device.sync)


class Profiler:
    """Times each function where it runs in the model, with the caches as it finds them there."""

    def __init__(
        self, machine: Any, inputs: list[Any], functions: Iterable[str], wait: Callable[[], None]
    ) -> None:
        self._wait = wait
        self._run: Callable[[], object] = lambda: machine["main"](*inputs)
        self._functions = set(functions)
        self._rounds: list[defaultdict[str, float]] = []
        self._started = 0.0
        machine.set_instrument(self._around_call)

    def time(self, _: float) -> np.ndarray:
        """A `Timer` of one run, which counts the kernels and nothing between them."""
        self._rounds.append(defaultdict(float))
        self._run()
        return np.array([sum(self._rounds[-1].values())])

    def function_ms(self, total_ms: float) -> dict[str, float]:
        """Each one's median share of `total_ms`."""
        medians = {name: median(times[name] for times in self._rounds) for name in self._rounds[0]}
        return {name: ms * total_ms / sum(medians.values()) for name, ms in medians.items()}

    def _around_call(self, _: Any, name: str, before: bool, *unused: Any) -> int:
        if before:
            self._started = perf_counter()
        elif name in self._functions:
            self._wait()
            self._rounds[-1][name] += (perf_counter() - self._started) * 1e3
        return 0
