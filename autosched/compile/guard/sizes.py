"""Picks the sizes at which a model with ranges is checked and timed.

A file does not say how its dimensions depend on one another. A decoder's mask is as long as its
cache and its tokens together, and a UNet takes only multiples of its stride. So such rules are
found by trying the model on small inputs.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, permutations

from autosched.workloads.ranges import TUNED_PLACES, TYPICAL, Dimension

Sizes = dict[Dimension, int]

_ODD_PLACES = (0.25, 0.6)
_PROBES = (3, 2, 7, 13, 19, 29)  # None is 1, which would broadcast.
_STEPS = (1, 2, 4, 8, 16, 32, 64)
_MOST_SUMMED_DIMENSIONS = 6  # The ways to tie them grow with the cube of their number.
_MOST_WORK = 1e10  # This bounds the model's bytes times all of the largest sizes.


@dataclass(frozen=True)
class _Tie:
    """States that a dimension is the sum of some others and a number."""

    dimension: Dimension
    parts: tuple[Dimension, ...]
    extra: int = 0


@dataclass(frozen=True)
class _Rule:
    ties: tuple[_Tie, ...] = ()
    step: int = 1  # Dimensions with a wide range take only its multiples.

    def tied(self, sizes: Sizes) -> Sizes | None:
        """Returns the sizes with the ties applied, or None if that leaves a range."""
        sizes = dict(sizes)
        for tie in self.ties:
            sizes[tie.dimension] = sum(sizes[part] for part in tie.parts) + tie.extra
        return sizes if all(d.low <= size <= d.high for d, size in sizes.items()) else None

    def step_of(self, dimension: Dimension) -> int:
        return self.step if dimension.high - dimension.low >= self.step else 1

    def rounded(self, sizes: Sizes) -> Sizes:
        rounded = {}
        for dimension, size in sizes.items():
            step = self.step_of(dimension)
            above = math.ceil(size / step) * step
            rounded[dimension] = above if above <= dimension.high else above - step
        return rounded


def sizes_text(sizes: Sizes) -> str:
    return ", ".join(f"{dimension.name}={size}" for dimension, size in sizes.items())


def sizes_at(dimensions: Sequence[Dimension], place: float) -> Sizes:
    return {dimension: dimension.at(place) for dimension in dimensions}


class SizeSearch:
    def __init__(self, dimensions: Sequence[Dimension], accepts: Callable[[Sizes], bool]) -> None:
        self._dimensions = dimensions
        self._accepts = accepts

    def wanted(self, model_bytes: int) -> list[Sizes]:
        """Returns the sizes that a check should cover. The first are those to time."""
        dimensions = self._dimensions
        least = {dimension: dimension.low for dimension in dimensions}
        wanted = [sizes_at(dimensions, place) for place in (TYPICAL, *TUNED_PLACES)]
        wanted.append(least)
        for place in _ODD_PLACES:
            wanted.append({d: min(d.at(place) | 1, d.high) for d in dimensions})
        small = sizes_at(dimensions, 0)
        wanted += [small | {dimension: dimension.high} for dimension in dimensions]
        if model_bytes * math.prod(d.high for d in dimensions) <= _MOST_WORK:
            wanted.append(sizes_at(dimensions, 1))
        return [sizes for number, sizes in enumerate(wanted) if sizes not in wanted[:number]]

    def attempts(self, wanted: Sizes) -> Iterator[Sizes]:
        """Yields the nearest sizes that keep to the model's rule, and then ever smaller ones."""
        tried: list[Sizes] = []
        while True:
            for sizes in map(self._rule.tied, (wanted, self._rule.rounded(wanted))):
                if sizes is not None and sizes not in tried:
                    tried.append(sizes)
                    yield sizes
            smaller = {d: (d.low + size) // 2 for d, size in wanted.items()}
            if smaller == wanted:
                return
            wanted = smaller

    def unreached(self, checked: Sequence[Sizes]) -> Iterator[str]:
        """Yields a sentence for each free dimension whose ends no sample came near."""
        tied = {tie.dimension for tie in self._rule.ties}
        for d in self._dimensions:
            reached = [sizes[d] for sizes in checked]
            if d in tied or not reached:
                continue
            if max(min(reached) - d.low, d.high - max(reached)) >= self._rule.step_of(d):
                yield (
                    f"ONNX Runtime ran the dimension {d.name!r} only from {min(reached)} to "
                    f"{max(reached)}, of its range {d.low}..{d.high}"
                )

    @cached_property
    def _rule(self) -> _Rule:
        """Returns the loosest rule under which the model accepts every probe."""
        for step in _STEPS if self._dimensions else ():
            for ties in self._possible_ties():
                rule = _Rule(ties, step)
                probes = list(filter(None, map(rule.tied, self._probes(rule))))
                if probes and all(map(self._accepts, probes)):
                    return rule
        return _Rule()

    def _probes(self, rule: _Rule) -> Iterator[Sizes]:
        """Yields small, unlike sizes, in which each dimension has a turn as the least."""
        count = min(max(2, len(self._dimensions)), len(_PROBES))
        for turn in range(count):
            sizes = {}
            for number, d in enumerate(self._dimensions):
                steps = _PROBES[(number + turn) % count]
                sizes[d] = min(max(d.low - 1, 0) + steps * rule.step_of(d), d.high)
            yield rule.rounded(sizes)

    def _possible_ties(self) -> Iterator[tuple[_Tie, ...]]:
        yield ()
        yield from ((tie,) for tie in _single_ties(self._dimensions))
        # The axes of several inputs that have no names are most often one dimension.
        firsts: dict[tuple[int, int], Dimension] = {}
        alike = []
        for d in self._dimensions:
            if (first := firsts.setdefault((d.low, d.high), d)) != d:
                alike.append(_Tie(d, (first,)))
        if alike:
            yield tuple(alike)
            yield from ((tie, *alike) for tie in _single_ties(list(firsts.values())))


def _single_ties(dimensions: Sequence[Dimension]) -> Iterator[_Tie]:
    if len(dimensions) > _MOST_SUMMED_DIMENSIONS:
        return
    # A sum comes first, since a mask that is too long may pass for one of the right length.
    for dimension in dimensions:
        others = [other for other in dimensions if other != dimension]
        yield from (_Tie(dimension, pair) for pair in combinations(others, 2))
    for extra in (0, 1):
        yield from (_Tie(one, (other,), extra) for other, one in permutations(dimensions, 2))
