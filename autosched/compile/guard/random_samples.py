"""Makes up inputs that a model is likely to accept, and that keep its outputs finite."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from autosched.compile.guard.sample import Arrays, Sample
from autosched.compile.guard.sizes import Sizes, sizes_at, sizes_text
from autosched.graph.onnx import walk as onnx_graph
from autosched.graph.onnx.dimensions import ranges_of
from autosched.workloads.ranges import TYPICAL, is_fixed


@dataclass(frozen=True)
class Distribution:
    name: str
    floats: tuple[float, float] | None  # A uniform range, or None for the standard normal.
    integers: tuple[int, int]  # Both ends included.


DISTRIBUTIONS = (
    Distribution("signed", floats=None, integers=(0, 1)),
    Distribution("positive", floats=(1.0, 3.0), integers=(1, 7)),
    Distribution("small positive", floats=(0.01, 0.5), integers=(0, 3)),
    Distribution("small signed", floats=(-0.5, 0.5), integers=(-5, 5)),
)
_BITS = (0, 1)


def random_inputs(model: onnx.ModelProto) -> Arrays:
    """Returns inputs to time a model on: signed values, any valid tokens, and nothing masked."""
    return RandomSamples(model).draw(DISTRIBUTIONS[0])


class RandomSamples:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = model.graph
        self._types = onnx_graph.input_types(model)
        self._sizes = sizes_at(ranges_of(model), TYPICAL)
        self._table_rows: dict[str, set[Any]] = {}  # Those of the tables that each input indexes.
        self._divisors: set[str] = set()
        sources = onnx_graph.input_sources(model.graph)
        constants = onnx_graph.constants(model.graph)
        shapes = {name: shape for name, (shape, _) in self._types.items()}
        shapes |= {name: tuple(tensor.dims) for name, tensor in constants.items()}
        for node in onnx_graph.all_nodes(model.graph):
            if node.op_type in ("Div", "Mod"):
                self._divisors |= sources.get(node.input[1], set())
            elif node.op_type in ("Gather", "GatherElements") and node.input[0] in shapes:
                axis = next((helper.get_attribute_value(entry) for entry in node.attribute), 0)
                rows = shapes[node.input[0]][axis]
                for name in sources.get(node.input[1], ()):
                    self._table_rows.setdefault(name, set()).add(rows)

    def at(self, sizes: Sizes) -> "RandomSamples":
        """Returns a maker of samples in which the dimensions with ranges have these sizes."""
        maker = copy(self)
        maker._sizes = sizes
        return maker

    def attempts(self, distribution: Distribution) -> Iterator[Sample]:
        """Yields a sample, and then ones with tamer integers for a model that refuses it."""
        label = f"{distribution.name} random inputs"
        yield self._sample(label, self.draw(distribution))
        if any(dtype.kind in "iu" for _, dtype in self._types.values()):
            for integers in (_BITS, (1, 1), (0, 0)):
                yield self._sample(label, self.draw(distribution, integers))

    def with_special_values(self) -> Sample | None:
        """Returns a sample with infinities or NaN in it, if the model tests for them."""
        operators = {node.op_type for node in onnx_graph.all_nodes(self._graph)}
        tested = {"IsInf": [np.inf, -np.inf], "IsNaN": [np.nan]}
        specials = [value for name in tested if name in operators for value in tested[name]]
        if not specials:
            return None
        inputs = self.draw(DISTRIBUTIONS[0])
        for array in inputs.values():
            if array.dtype.kind == "f":
                array.flat[::3] = specials
        return self._sample("inputs that are not all finite", inputs)

    def _sample(self, label: str, inputs: Arrays) -> Sample:
        if self._sizes:
            label += f" with {sizes_text(self._sizes)}"
        return Sample(label, inputs, sizes=self._sizes)

    def _fixed(self, size: Any) -> int:
        return size if is_fixed(size) else max(0, size.given(self._sizes))

    def draw(self, distribution: Distribution, integers: tuple[int, int] | None = None) -> Arrays:
        number = DISTRIBUTIONS.index(distribution)
        rng = np.random.default_rng(number)
        inputs: Arrays = {}
        for name, (declared, dtype) in self._types.items():
            shape = tuple(map(self._fixed, declared))
            is_mask = "mask" in name.lower() and name not in self._table_rows
            values: np.ndarray
            if dtype.kind == "f" and distribution.floats:
                values = rng.uniform(*distribution.floats, shape)
            elif dtype.kind == "f":
                values = rng.standard_normal(shape)
            elif is_mask and number == 0 and not integers:
                values = np.ones(shape)
            elif is_mask or dtype.kind == "b":
                # Each bit flips from one distribution to the next, so a flag is seen both ways.
                bits = np.random.default_rng([len(inputs), number // 2]).integers(2, size=shape)
                values = bits ^ (number % 2)
            else:
                low, high = integers or self._range(name, dtype, distribution)
                values = rng.integers(low, high, shape, endpoint=True)
                if name in self._divisors:  # Dividing an integer by zero ends the process.
                    values = np.where(values == 0, 1, values)
            inputs[name] = np.array(values, dtype)
        return inputs

    def _range(self, name: str, dtype: np.dtype, distribution: Distribution) -> tuple[int, int]:
        limits = np.iinfo(dtype)
        if name in self._table_rows:
            rows = min(map(self._fixed, self._table_rows[name]))
            return 0, min(max(rows - 1, 0), limits.max)
        if dtype == np.uint8 and distribution.integers[0] < 0:
            return 0, limits.max  # As in an image.
        return max(distribution.integers[0], limits.min), distribution.integers[1]
