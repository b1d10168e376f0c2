"""Finds the tensors of a float32 model that FP16 cannot hold. That needs no GPU."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from autosched.compile.guard.check import Guard
from autosched.compile.guard.sample import Sample
from autosched.compile.guard.yardsticks import non_floats, rounding_nodes
from autosched.devices.host import usable_cores
from autosched.errors import AutoschedError, InputError
from autosched.graph.onnx import walk
from autosched.graph.onnx.file import simplified
from autosched.system.onnx_runtime import open_session
from autosched.workloads.tensor import LARGEST_FLOAT16

REMEDY = "Use --precision bf16, which has the range of float32"

_log = logging.getLogger(__name__)


class Overflow(NamedTuple):
    tensor: str
    size: float
    sample: Sample
    is_factor: bool  # A product's factor is always rounded, and the others may stay in float32.

    def __str__(self) -> str:
        return (
            f"on {self.sample.label}, the tensor {self.tensor!r} reaches {self.size:.3g}, "
            f"and FP16 overflows past {LARGEST_FLOAT16:.0f}"
        )


def overflows(
    model: onnx.ModelProto, samples: Iterable[Sample], threads: int
) -> Iterator[Overflow]:
    """Yields them in the order of the nodes, for each sample. Subgraphs are not looked into."""
    nodes = list(rounding_nodes(model.graph, non_floats(model)))
    factors = {name for names, _ in nodes if len(names) > 1 for name in names}
    varying = walk.input_sources(model.graph)
    ordered = dict.fromkeys(name for names, result in nodes for name in (*names, result))
    watched = [name for name in ordered if name in varying]
    if not watched:
        return
    session = open_session(_with_peaks(model, watched).SerializeToString(), threads, quiet=True)
    for sample in samples:
        for name, peak in zip(watched, session.run(None, sample.inputs), strict=True):
            if LARGEST_FLOAT16 < peak < np.inf:
                yield Overflow(name, float(peak), sample, name in factors)


def refuse_overflow(path: Path, model: onnx.ModelProto, real: Sequence[Sample]) -> str:
    """Raises if a factor overflows, for a library that cannot be run. Returns what was found."""
    threads = usable_cores()
    try:
        samples = [sample for sample, _ in Guard(model, threads, real).samples]
    except InputError:
        raise
    except AutoschedError:
        return ", and ONNX Runtime cannot run the model to look for overflow in FP16"
    found = list(overflows(simplified(path, model), samples, threads))
    for overflow in found:
        if overflow.is_factor:
            others = "" if real else ", or give typical inputs with --inputs"
            raise AutoschedError(f"{overflow}. No library was written. {REMEDY}{others}")
    if found:
        _log.warning("%s, unless that tensor stays in float32. %s", found[0], REMEDY)
    return "; only the range of FP16 was checked"


def _with_peaks(model: onnx.ModelProto, names: list[str]) -> onnx.ModelProto:
    """Returns the model with the largest magnitude of each of these tensors as its outputs."""
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    for name in names:
        probed.graph.node.append(helper.make_node("Abs", [name], [f"{name}.size"]))
        peak = helper.make_node("ReduceMax", [f"{name}.size"], [f"{name}.peak"], keepdims=0)
        probed.graph.node.append(peak)
    probed.graph.ClearField("output")
    probed.graph.output.extend(walk.untyped([f"{name}.peak" for name in names]))
    return probed
