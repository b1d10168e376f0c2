"""Keeps account of the If branches that the samples take, and finds samples for the others."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from autosched.compile.guard.sample import Arrays, Sample
from autosched.graph.onnx import walk as onnx_graph
from autosched.graph.onnx.converters.node import describe
from autosched.system.onnx_runtime import open_session

_SIDES = ("then_branch", "else_branch")
_TRIES = 96
_MOST_SAMPLES_AN_IF = 6
_MOST_VALUES = 8  # A constant with more values than this is not a threshold.


class Branches:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = model.graph
        self._ifs: list[onnx.NodeProto] = []  # Number n has the branches 2n and 2n + 1.
        self._taken: set[int] = set()
        self._tested: set[int] = set()
        self._sources = onnx_graph.input_sources(model.graph)
        if any(node.op_type == "If" for node in model.graph.node):
            traced = onnx_graph.with_graph(model, model.graph)
            self._trace(traced.graph, [])
            self._session = open_session(traced.SerializeToString(), threads=1, quiet=True)

    def take(self, inputs: Arrays, *, is_finite: bool) -> None:
        """Notes a sample's branches. One that gave no finite outputs has not been tested."""
        branches = self._taken_by(inputs)
        self._taken |= branches
        if is_finite:
            self._tested |= branches

    def untested(self) -> Iterator[str]:
        """Yields a sentence for each branch that other inputs could test."""
        for branch in self._open():
            name = f"the {_SIDES[branch % 2]} of {describe(self._ifs[branch // 2])}"
            yield f"{name} was never finite" if branch in self._taken else f"no input took {name}"

    def samples_for_the_rest(self, base: Arrays) -> Iterator[Sample]:
        """Yields samples that take a new branch, from the constants that conditions depend on."""
        rng = np.random.default_rng(0)
        found = 0
        for _ in range(_TRIES):
            branches = self._open()
            if not branches or found >= _MOST_SAMPLES_AN_IF * len(self._ifs):
                return
            node = self._ifs[rng.choice(branches) // 2]
            thresholds = self._thresholds(node.input[0])
            inputs = dict(base)
            for name in sorted(self._sources[node.input[0]]):
                inputs[name] = _near(thresholds[rng.integers(len(thresholds))], base[name], rng)
            if self._taken_by(inputs).intersection(branches):
                yield Sample(f"inputs chosen for {describe(node)}", inputs)
                found += 1
                base = inputs  # An If inside the new branch is reached only from here.

    def _open(self) -> list[int]:
        """Returns the untested branches of each reached If whose condition depends on an input."""
        opposites = {branch ^ 1 for branch in self._taken}
        untested = (opposites | self._taken) - self._tested
        return sorted(n for n in untested if self._ifs[n // 2].input[0] in self._sources)

    def _taken_by(self, inputs: Arrays) -> set[int]:
        if self._ifs:
            with suppress(Exception):  # Inputs that ONNX Runtime refuses take no branch.
                return set(self._session.run(None, inputs)[-1].tolist())
        return set()

    def _trace(self, graph: onnx.GraphProto, own: list[int]) -> None:
        """Gives the graph a last output that lists `own` and the branches taken inside it."""
        name = f"autosched.branches{own}"
        parts = [f"{name}.own"]
        for node in graph.node:
            if node.op_type == "If":
                first = 2 * len(self._ifs)
                self._ifs.append(node)
                for side, attribute in enumerate(_SIDES):
                    self._trace(onnx_graph.subgraphs(node)[attribute], [first + side])
                parts.append(f"{name}.{first}")
                node.output.append(parts[-1])
        listed = numpy_helper.from_array(np.array(own, np.int64))
        graph.node.append(helper.make_node("Constant", [], parts[:1], value=listed))
        graph.node.append(helper.make_node("Concat", parts, [name], axis=0))
        graph.output.append(helper.make_tensor_value_info(name, TensorProto.INT64, [None]))

    def _thresholds(self, condition: str) -> list[np.ndarray]:
        """Returns zero, and the small constants that a condition is computed from."""
        needed = {condition}
        for node in reversed(list(onnx_graph.all_nodes(self._graph))):
            if needed.intersection(node.output):
                needed.update(node.input)
        constants = onnx_graph.constants(self._graph)
        tensors = [constants[name] for name in sorted(needed & constants.keys())]
        small = [numpy_helper.to_array(x) for x in tensors if 0 < np.prod(x.dims) <= _MOST_VALUES]
        return [np.zeros(()), *(x for x in small if np.isfinite(x).all())]


def _near(threshold: np.ndarray, like: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns an input that lies at the threshold, or to one side of it."""
    if threshold.size == like.size:
        centre = threshold.astype(np.float64).reshape(like.shape)
    else:
        centre = np.full(like.shape, rng.choice(threshold.ravel()), np.float64)
    side = rng.integers(-1, 2)
    if like.dtype.kind == "f":
        # Values that are all the same would hide most faults of the branch.
        steps = rng.uniform(0.1, 2, like.shape) * np.maximum(1, np.abs(centre))
        return np.array(centre + side * steps, like.dtype)
    with np.errstate(invalid="ignore"):
        return np.array(centre + side).astype(like.dtype)
