"""Adds nodes to a graph, computing at once whatever depends on constants alone."""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np

from autosched.graph.nodes import Axis, KernelCall, Map, Node, Read, Reshape, Value, row_major
from autosched.workloads.base import Workload
from autosched.workloads.formula import FUNCTIONS, Apply
from autosched.workloads.ranges import UnknownSizeError, is_fixed
from autosched.workloads.reduction import Reduction
from autosched.workloads.tensor import FLOAT32, DType, Shape


def constant(array: np.ndarray | float, dtype: DType = FLOAT32) -> Value:
    values = np.asarray(array, dtype=dtype.name)
    return Value(values.shape, dtype, values)


def broadcast_shape(*shapes: Shape) -> Shape:
    """Does what NumPy's `broadcast_shapes` does, for ranged sizes too."""
    axes = [set(sizes) - {1} for sizes in zip_longest(*(s[::-1] for s in shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in axes):
        raise UnknownSizeError(f"only a run can tell how {shapes} broadcast")
    return tuple(max(sizes, default=1) for sizes in reversed(axes))


def _rearranged(source: Value, rearrange: Callable[[np.ndarray], np.ndarray]) -> Value:
    """Returns a constant with its elements, and any scales of them, in other places."""
    assert source.constant is not None
    result = constant(rearrange(source.constant), source.dtype)
    result.scales = None if source.scales is None else rearrange(source.scales)
    return result


class GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._reshaped_from: dict[Value, Value] = {}
        self._transposed_from: dict[Value, tuple[Value, tuple[int, ...]]] = {}
        # This has the pair that a scale and a zero point were cut from, if a kernel computes them.
        self.quantizations: dict[tuple[Value, Value], Value] = {}

    def apply(self, function: str, *operands: Value | float) -> Value:
        """Applies an elementwise function, with NumPy's broadcasting."""
        values = [x if isinstance(x, Value) else constant(x) for x in operands]
        if all(value.constant is not None for value in values):
            with np.errstate(all="ignore"):
                return constant(FUNCTIONS[function](*(value.constant for value in values)))
        if function == "sub" and values[1].constant is not None:
            return self.apply("add", values[0], constant(-values[1].constant))
        if moved := self._apply_before_transpose(function, values):
            return moved
        output = Value(broadcast_shape(*(value.shape for value in values)), values[0].dtype)
        formula = Apply(function, tuple(Read.broadcast(value, output.shape) for value in values))
        self.nodes.append(Map(output, formula))
        return output

    def _apply_before_transpose(self, function: str, values: list[Value]) -> Value | None:
        """Applies a function before the transpose that its operands share, if they share one.

        The work then meets the kernel that can take it in, and the transpose meets its inverse.
        """
        orders = {self.untransposed(v)[1] for v in values if v.constant is None}
        order = orders.pop()
        is_shared_transpose = not orders and list(order) != sorted(order)
        if not is_shared_transpose or any(len(value.shape) > len(order) for value in values):
            return None
        back = [order.index(axis) for axis in range(len(order))]

        def before(value: Value) -> Value:
            # What was transposed is never a transpose itself, so the work moves only once.
            if value.constant is None:
                return self.untransposed(value)[0]
            ones = (1,) * (len(order) - len(value.shape))
            return self.transpose(self.reshape(value, ones + value.shape), back)

        return self.transpose(self.apply(function, *map(before, values)), order)

    def untransposed(self, value: Value) -> tuple[Value, tuple[int, ...]]:
        """Returns what a value is a transpose of, and in which order. Most are their own."""
        return self._transposed_from.get(value, (value, tuple(range(len(value.shape)))))

    def view(self, source: Value, shape: Shape, axes: Sequence[Axis]) -> Value:
        """Returns a slice, transpose or broadcast. `axes` has one for each axis of the source."""
        moving = (
            a if a.follows is not None and shape[a.follows] > 1 else Axis(None, a.start)
            for a in axes
        )
        read = Read(source, tuple(moving))
        offset, strides = read.walk(len(shape))
        in_order = all(
            size == 1 or stride == plain
            for size, stride, plain in zip(shape, strides, row_major(shape), strict=True)
        )
        if in_order and source.size == math.prod(shape):
            return self.reshape(source, shape)
        if source.constant is not None and is_fixed(offset, *shape):

            def strided(array: np.ndarray) -> np.ndarray:
                # It may be a strided view itself, which `ravel` copies and `reshape` keeps.
                flat = array.ravel()[offset:]
                steps = [stride * flat.itemsize for stride in strides]
                return np.lib.stride_tricks.as_strided(flat, shape, steps)

            return _rearranged(source, strided)
        output = Value(shape, source.dtype)
        self.nodes.append(Map(output, read))
        return output

    def broadcast(self, source: Value, shape: Shape) -> Value:
        return self.view(source, shape, Read.broadcast(source, shape).axes)

    def transpose(self, source: Value, order: Sequence[int]) -> Value:
        source, earlier = self.untransposed(source)
        order = tuple(earlier[axis] for axis in order)
        if list(order) == sorted(order):
            return source
        shape = tuple(source.shape[axis] for axis in order)
        nodes_before = len(self.nodes)
        output = self.view(source, shape, [Axis(order.index(axis)) for axis in range(len(order))])
        if len(self.nodes) > nodes_before:  # Else it is a constant, or an earlier value.
            self._transposed_from[output] = source, order
        return output

    def slice(self, source: Value, ranges: dict[int, range]) -> Value:
        shape = tuple(
            len(ranges[n]) if n in ranges else size for n, size in enumerate(source.shape)
        )
        return self.sliced(source, shape, {n: (r.start, r.step) for n, r in ranges.items()})

    def sliced(self, source: Value, shape: Shape, cuts: dict[int, tuple[int, int]]) -> Value:
        """Returns a slice of this shape. `cuts` has the start and the step on each cut axis."""
        return self.view(source, shape, [Axis(n, *cuts.get(n, ())) for n in range(len(shape))])

    def reshape(self, source: Value, shape: Shape) -> Value:
        source = self._reshaped_from.get(source, source)
        if source.shape == shape:
            return source
        if source.constant is not None:
            return _rearranged(source, lambda array: array.reshape(shape))
        output = Value(shape, source.dtype)
        self.nodes.append(Reshape(output, source))
        self._reshaped_from[output] = source
        return output

    def kernel(self, workload: Workload, shape: Shape | None = None, **operands: Value) -> Value:
        output = Value(workload.output_shape if shape is None else shape, workload.output.dtype)
        self.nodes.append(KernelCall(output, workload, operands))
        return output

    def reduce(self, function: str, source: Value, axes: Sequence[int]) -> Value:
        """Reduces the axes to a size of one. Adjacent ones take one kernel together."""
        reduced = {axis % len(source.shape) for axis in axes}
        while reduced:
            first = last = max(reduced)
            while first - 1 in reduced:
                first -= 1
            reduced -= set(range(first, last + 1))
            before = source.shape[:first]
            stretch = source.shape[first : last + 1]
            after = source.shape[last + 1 :]
            length = math.prod(stretch)
            if length > 1:
                workload = Reduction(
                    function, outer=math.prod(before), length=length, inner=math.prod(after)
                )
                source = self.kernel(workload, (*before, *[1] * len(stretch), *after), data=source)
        return source
