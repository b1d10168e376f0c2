"""Describes the sampling decisions of a sketch as knobs, whose values are whole numbers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autosched.spaces.space import Columns

# A location is one of these two, or else `FIRST_LOOP` plus the number of a consumer's loop.
AT_ROOT, INLINED, FIRST_LOOP = 0, 1, 2
_TVM_LOCATIONS = {AT_ROOT: -1, INLINED: -2}


@dataclass(frozen=True)
class Tile:
    """Splits a loop into factors of its extent. The outermost is whatever the others leave."""

    name: str
    extent: int
    parts: int
    most_innermost: int

    @property
    def knobs(self) -> list[str]:
        return [f"{self.name}.{part}" for part in range(1, self.parts)] if self.extent > 1 else []

    @cached_property
    def _divisors(self) -> np.ndarray:
        small = np.arange(1, math.isqrt(self.extent) + 1)
        small = small[self.extent % small == 0]
        return np.union1d(small, self.extent // small)

    @property
    def choices(self) -> dict[str, list[int]]:
        choices = dict.fromkeys(self.knobs, self._divisors.tolist())
        for innermost in self.knobs[-1:] if self.most_innermost > 0 else ():
            choices[innermost] = self._divisors[self._divisors <= self.most_innermost].tolist()
        return choices

    def factor(self, part: int, knobs: Columns) -> np.ndarray | int:
        if self.extent == 1:
            return 1
        if part:
            return knobs[f"{self.name}.{part}"]
        return self.extent // math.prod(knobs[name] for name in self.knobs)

    def repaired(self, knobs: Columns) -> dict[str, np.ndarray]:
        """Returns the nearest factors that fit the extent. The inner ones get their way first."""
        left = np.full((len(knobs["sketch"]), 1), self.extent)
        fitted = {}
        for name, choices in reversed(self.choices.items()):
            values = np.array(choices)
            gaps = np.abs(np.log(values / np.maximum(knobs[name], 1)[:, None]))
            fitted[name] = values[np.where(left % values, np.inf, gaps).argmin(axis=1)]
            left = left // fitted[name][:, None]
        return fitted

    def decision(self, knobs: Mapping[str, int]) -> list[int]:
        inner = [knobs[name] for name in self.knobs] or [1] * (self.parts - 1)
        return [self.extent // math.prod(inner), *inner]

    def knobs_of(self, decision: Sequence[int]) -> dict[str, int]:
        return dict(zip(self.knobs, decision[1:], strict=False))


@dataclass(frozen=True)
class Option:
    """Picks one of a few values, such as how many steps to unroll."""

    name: str
    values: tuple[int, ...]

    @property
    def choices(self) -> dict[str, list[int]]:
        return {self.name: list(self.values)}

    def repaired(self, knobs: Columns) -> dict[str, np.ndarray]:
        values = np.array(self.values)
        return {self.name: values[np.abs(values - knobs[self.name][:, None]).argmin(axis=1)]}

    def decision(self, knobs: Mapping[str, int]) -> int:
        return self.values.index(knobs[self.name])

    def knobs_of(self, decision: int) -> dict[str, int]:
        return {self.name: self.values[decision]}


@dataclass(frozen=True)
class Location:
    """Says where a block is computed. What is possible depends on the loops around it."""

    block: str

    @property
    def name(self) -> str:
        return f"{self.block}.at"

    def decision(self, knobs: Mapping[str, int]) -> int:
        return _TVM_LOCATIONS.get(knobs[self.name], knobs[self.name] - FIRST_LOOP)

    def knobs_of(self, decision: int) -> dict[str, int]:
        ours = {theirs: location for location, theirs in _TVM_LOCATIONS.items()}
        return {self.name: ours.get(decision, decision + FIRST_LOOP)}


Decision = Tile | Option | Location
