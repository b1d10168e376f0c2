"""Writes the three stages of a group normalization.

moments   adds up each channel's values, and their squares
factors   turns the sums of a group into a mean, a scale and an offset for each of its channels
core      stores (value - mean) * scale + offset, through the epilogue
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

from tvm import tirx

from autosched.backends.cpu.emitter import Buffer, Emitter, Expr, cast, joined, load, splat
from autosched.backends.cpu.epilogue import ResultWriter
from autosched.backends.cpu.templates.streams.code import parts_of_a_row
from autosched.spaces.sums import PARTIAL_SUM_TERMS
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.group_norm import GroupNorm
from autosched.workloads.tensor import FLOAT32, FLOAT64, Tensor

_MOMENTS = 2
_FACTORS = 3
_CHAINS = 2  # Each step of a sum waits for the one before it, so a run keeps several.


@dataclass(frozen=True, kw_only=True)
class Planes:
    """Sees images as [image][plane][pixel][block]. A task is one of `parts` shares of a plane."""

    batch: int
    channels: int
    pixels: int
    block: int
    lanes: int
    parts: int
    parallel: bool

    @classmethod
    def of(cls, norm: GroupNorm, *, block: int, lanes: int, threads: int) -> Self:
        pixels = math.prod(norm.image)
        planes = norm.batch * norm.channels // block
        return cls(
            batch=norm.batch,
            channels=norm.channels,
            pixels=pixels,
            block=block,
            lanes=lanes,
            parts=parts_of_a_row(planes, threads, pixels // PARTIAL_SUM_TERMS),
            parallel=threads > 1,
        )

    @property
    def count(self) -> int:
        return self.all_channels // self.block

    @property
    def all_channels(self) -> int:
        return self.batch * self.channels

    @property
    def elements(self) -> int:
        return self.all_channels * self.pixels

    @property
    def moments(self) -> Tensor:
        """Returns the buffer of [part][sum or sum of squares][image][channel]."""
        return Tensor.flat(self.parts * _MOMENTS * self.all_channels, FLOAT64)

    @property
    def factors(self) -> Tensor:
        """Returns the buffer of [mean, scale or offset][image][channel]."""
        return Tensor.flat(_FACTORS * self.all_channels, FLOAT32)

    def moment_at(self, part: Expr, moment: int, channel: Expr) -> Expr:
        return (part * _MOMENTS + moment) * self.all_channels + channel


@dataclass(frozen=True)
class MomentsCode:
    planes: Planes

    def lower(self) -> Any:
        code, planes = Emitter(FLOAT32), self.planes
        data = code.parameter("data", planes.elements)
        moments = code.parameter("moments", planes.moments.size, FLOAT64)
        # A step is one pixel's channels, or else a vector of one channel's pixels.
        step = planes.block if planes.block > 1 else planes.lanes
        steps, stray_pixels = divmod(planes.pixels * planes.block, step)
        runs, last_steps = divmod(steps, PARTIAL_SUM_TERMS)
        with code.tasks(planes.count, planes.parts, parallel=planes.parallel) as (plane, part):
            start = code.let(plane * (planes.pixels * planes.block))
            totals = _Totals(code, data, step, planes.lanes)
            with code.loop(*code.share(part, planes.parts, runs)) as run:
                totals.add_steps(start + run * (PARTIAL_SUM_TERMS * step), PARTIAL_SUM_TERMS)
            with code.when(planes.parts == 1 or part < 1):
                totals.add_steps(start + (steps - last_steps) * step, last_steps)
                totals.add_elements(start + steps * step, stray_pixels)
            for moment, sums in enumerate(totals.sums):
                self._store(
                    code, sums, moments, planes.moment_at(part, moment, plane * planes.block)
                )
        return code.function()

    def _store(self, code: Emitter, sums: Buffer, moments: Buffer, target: Expr) -> None:
        block, lanes = self.planes.block, self.planes.lanes
        if block == 1:
            total = code.across_lanes(code.let(load(sums, 0, lanes)), lanes, tirx.Add)
            code.store(moments, target, total, lanes=1)
        else:
            for at, width in code.vectors(block, lanes):
                code.store(moments, target + at, load(sums, at, width), width)


class _Totals:
    """Keeps the sum and the sum of squares of each element of a step, in float64.

    A short run is added up in float32, as distances from its first value. So a large mean enters
    only in float64, where it leaves the variance enough digits.
    """

    def __init__(self, code: Emitter, data: Buffer, step: int, lanes: int) -> None:
        self._code = code
        self._data = data
        self._step = step
        self._lanes = lanes
        self.sums = [code.stack_buffer(step, FLOAT64) for _ in range(_MOMENTS)]
        for at, width in code.vectors(step, lanes):
            for sums in self.sums:
                code.store(sums, at, code.constant(0.0, width, FLOAT64), width)

    def add_steps(self, start: Expr, count: int) -> None:
        # The last vector cannot overlap the one before it, whose lanes would count twice.
        rest = self._step % self._lanes
        whole = self._step - rest
        if count:
            for at, lanes in self._code.vectors(whole, self._lanes):
                self._add_run(start + at, count, gap=self._step, slot=at, lanes=lanes)
        if count and rest:
            self._add_run(start + whole, count, gap=self._step, slot=whole, lanes=rest)

    def add_elements(self, start: Expr, count: int) -> None:
        """Adds values that fill no vector to the sums of the first lane."""
        if count:
            self._add_run(start, count, gap=1, slot=0, lanes=1)

    def _add_run(self, start: Expr, count: int, *, gap: int, slot: Expr, lanes: int) -> None:
        code = self._code
        start = code.let(start)
        pivot = code.hold(load(self._data, start, lanes))
        distances, squares = (code.registers(_CHAINS, lanes) for _ in range(_MOMENTS))
        for chain in range(_CHAINS):
            distances[chain] = squares[chain] = code.constant(0.0, lanes)
        for number in range(1, count):
            chain = number % _CHAINS
            distance = code.hold(load(self._data, start + number * gap, lanes) - pivot)
            distances[chain] = distances[chain] + distance
            squares[chain] = distance * distance + squares[chain]

        def widened(*terms: Expr) -> Expr:
            return code.hold(cast(reduce(tirx.Add, terms), FLOAT64, lanes))

        wide_pivot = widened(pivot)
        moved = widened(*(distances[chain] for chain in range(_CHAINS)))
        squared = widened(*(squares[chain] for chain in range(_CHAINS)))
        total = code.hold(wide_pivot * code.constant(count, lanes, FLOAT64) + moved)
        additions = total, wide_pivot * (total + moved) + squared
        for sums, addition in zip(self.sums, additions, strict=True):
            code.store(sums, slot, load(sums, slot, lanes) + addition, lanes)


@dataclass(frozen=True)
class FactorsCode:
    planes: Planes
    groups: int
    epsilon: float

    def lower(self) -> Any:
        code, planes = Emitter(FLOAT64), self.planes
        moments = code.parameter("moments", planes.moments.size)
        gains = code.parameter("gain", planes.channels, FLOAT32)
        shifts = code.parameter("shift", planes.channels, FLOAT32)
        factors = code.parameter("factors", planes.factors.size, FLOAT32)
        members = planes.channels // self.groups
        with code.loop(planes.batch) as image, code.loop(self.groups) as group:
            first = image * planes.channels
            mean, spread = self._statistics(code, moments, first + group * members, members)
            narrow_mean = code.hold(cast(mean, FLOAT32, 1))
            lost = code.hold(mean - cast(narrow_mean, FLOAT64, 1))
            with code.loop(members, start=group * members) as channel:
                gain, shift = (cast(load(x, channel, 1), FLOAT64, 1) for x in (gains, shifts))
                scale = code.hold(gain / spread)
                for row, factor in enumerate((narrow_mean, scale, shift - lost * scale)):
                    at = row * planes.all_channels + first + channel
                    code.store(factors, at, cast(factor, FLOAT32, 1), lanes=1)
        return code.function()

    def _statistics(
        self, code: Emitter, moments: Buffer, first: Expr, members: int
    ) -> tuple[Expr, Expr]:
        """Returns the mean of a group, and what its centred values are divided by."""
        planes = self.planes
        zero = code.constant(0.0, 1)
        totals = code.registers(_MOMENTS, 1)
        totals[0] = totals[1] = zero
        with code.loop(planes.parts) as part, code.loop(members, start=first) as channel:
            for moment in range(_MOMENTS):
                term = load(moments, planes.moment_at(part, moment, channel), 1)
                totals[moment] = totals[moment] + term
        count = code.constant(members * planes.pixels, 1)
        mean = code.hold(totals[0] / count)
        variance = tirx.Max(zero, totals[1] / count - mean * mean)
        return mean, code.hold(tirx.sqrt(variance + code.constant(self.epsilon, 1)))


@dataclass(frozen=True)
class NormalizingCode:
    planes: Planes
    width: int  # The lanes in flight.
    epilogue: Epilogue

    def lower(self) -> Any:
        code, planes = Emitter(FLOAT32), self.planes
        block = planes.block
        data = code.parameter("data", planes.elements)
        factors = code.parameter("factors", planes.factors.size)
        result = ResultWriter(code, planes.elements, self.epilogue)
        length = planes.pixels * block

        def write(at: Expr, lanes: int, mean: Expr, scale: Expr, offset: Expr) -> None:
            centred = code.hold(load(data, at, lanes) - mean)
            result.store(at, code.hold(centred * scale + offset), lanes)

        with code.tasks(planes.count, planes.parts, parallel=planes.parallel) as (plane, part):
            start = code.let(plane * length)
            rows = [row * planes.all_channels + plane * block for row in range(_FACTORS)]
            if self.width % block == 0:
                # Every vector has the same channels in the same lanes.
                lanes = min(self.width, length)
                held = [
                    code.hold(_repeated(load(factors, row, block), block, lanes)) for row in rows
                ]
                for at, _ in code.vectors(length, lanes, part, planes.parts):
                    write(start + at, lanes, *held)
            else:
                with code.loop(*code.share(part, planes.parts, planes.pixels)) as pixel:
                    for at, lanes in code.vectors(block, self.width):
                        loaded = (load(factors, row + at, lanes) for row in rows)
                        write(start + pixel * block + at, lanes, *loaded)
        return code.function()


def _repeated(vector: Expr, lanes: int, new_lanes: int) -> Expr:
    if lanes == 1:
        return splat(vector, new_lanes)
    return joined([vector] * (new_lanes // lanes), new_lanes)
