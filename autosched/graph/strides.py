"""Follows a value back through reshapes and views, to where its elements already lie."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from autosched.graph.nodes import Map, Read, Reshape, Value
from autosched.graph.patterns import Patterns
from autosched.workloads.ranges import is_fixed, quotient
from autosched.workloads.tensor import Shape


class Run(NamedTuple):
    extent: int
    stride: int


# The runs that an axis counts through, outermost first. An axis that joins two of a transposed
# tensor has two, and an axis of one has none.
Runs = tuple[Run, ...]


@dataclass(frozen=True)
class Placement:
    """Says that a value is `scale` times the elements of `base` at these places."""

    base: Value
    offset: int
    axes: tuple[Runs, ...]
    scale: float = 1.0

    @classmethod
    def plain(cls, value: Value) -> "Placement":
        axes = regrouped([Run(value.size, 1)], value.shape)
        assert axes is not None
        return cls(value, 0, axes)

    def reshaped(self, shape: Shape) -> "Placement | None":
        axes = regrouped(joined(self.axes), shape)
        return None if axes is None else replace(self, axes=axes)

    def viewed(self, read: Read, shape: Shape) -> "Placement | None":
        """Returns the placement of a view of this shape, unless it cuts an axis of several runs."""
        axes = [joined([[Run(size, 0)]]) for size in shape]
        offset = self.offset
        for axis, size, runs in zip(read.axes, read.value.shape, self.axes, strict=True):
            is_whole = axis.follows is not None and shape[axis.follows] == size
            if len(runs) > 1 and not is_whole:
                return None
            stride = runs[0].stride if runs else 0
            offset += axis.start * stride
            if axis.follows is not None:
                cut = [Run(shape[axis.follows], stride * axis.step)]
                axes[axis.follows] = runs if is_whole else joined([cut])
        return replace(self, offset=offset, axes=tuple(axes))

    def inverse(self, base: Value, shape: Shape) -> "Placement | None":
        """Returns where in `base` each element of its own base goes, if it only reorders those."""
        runs = joined(self.axes)
        strides = {run: math.prod(r.extent for r in runs[n + 1 :]) for n, run in enumerate(runs)}
        inverted: list[Run] = []
        while len(inverted) < len(runs):
            covered = math.prod(run.extent for run in inverted)
            if not (run := next((run for run in runs if run.stride == covered), None)):
                return None
            inverted.insert(0, Run(run.extent, strides[run]))
        is_whole = base.size == self.base.size and self.scale == 1
        return Placement(base, 0, (tuple(inverted),)).reshaped(shape) if is_whole else None


def placements(value: Value, graph: Patterns) -> Iterator[Placement]:
    """Yields each way to read the value, from the earliest tensor that holds it to itself."""
    node = graph.makers.get(value)
    found: Iterable[Placement | None] = ()
    if isinstance(node, Reshape):
        found = (each.reshaped(value.shape) for each in placements(node.source, graph))
    elif isinstance(node, Map) and isinstance(read := node.formula, Read):
        if read.value.dtype == value.dtype:
            found = (each.viewed(read, value.shape) for each in placements(read.value, graph))
    elif scaled := graph.unscaled(value):
        source, factor = scaled
        found = (replace(each, scale=each.scale * factor) for each in placements(source, graph))
    yield from filter(None, found)
    yield Placement.plain(value)


def joined(axes: Iterable[Iterable[Run]]) -> Runs:
    """Returns the fewest runs that count through all of the axes."""
    runs: list[Run] = []
    for run in (run for axis in axes for run in axis if run.extent != 1):
        if runs and runs[-1].stride == run.extent * run.stride:
            runs[-1] = Run(runs[-1].extent * run.extent, run.stride)
        else:
            runs.append(run)
    return tuple(runs)


def regrouped(runs: Sequence[Run], shape: Shape) -> tuple[Runs, ...] | None:
    """Deals the runs out to the axes of a shape, and splits them where that comes out even."""
    left = list(joined([runs]))
    axes: list[Runs] = []
    for size in reversed(shape):
        own: Runs = ()
        while size != 1:
            extent, stride = left.pop() if left else Run(0, 0)
            if (outer := quotient(extent, size)) not in (None, 0, 1):
                left.append(Run(outer, stride * size))
                extent = size
            own = (Run(extent, stride), *own)
            if (size := quotient(size, extent)) is None:
                return None
        axes.insert(0, own)
    return None if left else tuple(axes)


def common_shape(all_runs: Sequence[Runs]) -> Shape | None:
    """Returns the fewest axes along which each of these has just one run."""
    extents = [[run.extent for run in runs] for runs in all_runs]
    shape: Shape = ()
    while all(extents):
        last = [sizes.pop() for sizes in extents]
        candidates = [math.gcd(*last)] if is_fixed(*last) else last
        dividing = (n for n in candidates if all(quotient(each, n) for each in last))
        if (size := next(dividing, 1)) == 1:
            return None
        shape = (size, *shape)
        for sizes, each in zip(extents, last, strict=True):
            sizes += [each // size] if each != size else []
    return shape or (1,)
