"""Estimates the cycles of one block of a sketch, from its tile and its traffic."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from autosched.backends.cpu.templates.sketches.unrolling import Unrolling
from autosched.devices.cpu import CACHE_LINE_BYTES, Cpu
from autosched.sketches.nest import Access, Nest
from autosched.sketches.spacings import Spacing
from autosched.spaces.space import Columns
from autosched.workloads.expression.terms import GUARD, MATH, Stage, operations_of
from autosched.workloads.tensor import FLOAT32

_PER_CYCLE = 2  # So many vector operations start in a cycle, and as many loads.
_LATENCY_CYCLES = 4
_SLOW_OPERATIONS = dict.fromkeys(MATH, 24) | {"/": 12, "sqrt": 16}
_GATHER_LOADS = 2.5  # For each element that does not lie beside the last.
GUARDED_CYCLES = 1.5  # A guard makes its statement scalar.
_LOOP_CYCLES = 6
_SPARE_REGISTERS = 2
_SPILL_CYCLES = 8  # Once any sum lives in memory, each turn of the loop waits for it.
_UNROLLED_BY_LLVM = 4
_CACHE_SHARE = 0.75
_L1_WAY_BYTES = 4096
_RAGGED_COST = 2  # LLVM works on the last lanes of such a vector in pieces.
_CARRIED_CYCLES = 1.5  # For each element of a vector that is taken apart and put together again.
_CHOICES = {"min", "max", "select"}
_L2_BYTES_A_CYCLE = 32
L3_BYTES_A_CYCLE = 6


def instructions(stage: Stage) -> float:
    """Returns the vector instructions of one step. A product that is added is one with its sum."""
    names = [name for value in stage.values for name in operations_of(value)]
    fused = min(names.count("*"), names.count("+") + names.count("-"))
    return max(1, sum(_SLOW_OPERATIONS.get(name, 1) for name in names) - fused)


def is_guarded(stage: Stage) -> bool:
    return any(getattr(part, "function", None) == GUARD for part in stage.parts)


def _is_odd(lengths: np.ndarray) -> np.ndarray:
    """Tells which lengths are neither zero nor a power of two."""
    return np.asarray(np.bitwise_count(lengths.astype(int)) > 1)


class BlockCost:
    """Accounts for one pass over a block. Its tile is all that lies inside its last reduction."""

    def __init__(
        self,
        nest: Nest,
        unroll: np.ndarray,
        is_compact: Columns,
        spacings: Mapping[Spacing, np.ndarray],
        cpu: Cpu,
    ) -> None:
        """Takes, by tensor, whether it is made a part at a time in a buffer of just that size.

        It also takes, for each spacing of its operands' zeros, whether all its sources are inlined.
        """
        self._is_compact = is_compact
        self._nest = nest
        self._cpu = cpu
        self._unrolling = Unrolling(nest, unroll)
        self._lanes = cpu.lanes(FLOAT32) * FLOAT32.itemsize // max(2, nest.store.itemsize)
        self._last_reduction = nest.last_where(nest.reduces)
        self._innermost = self._unrolling.vector_loop
        self._in_tile = nest.places > self._last_reduction[:, None]
        self.live_share = self._unrolling.live_share(spacings)
        self.vector_length = self._unrolling.vector_length
        self.tile = nest.product(self._in_tile)
        self.statements = self.tile / self.vector_length
        self.registers = self.statements * np.ceil(self.vector_length / self._lanes)
        self.used_lanes = self.tile / self.registers / self._lanes
        self.is_unrolled = self.statements <= np.maximum(unroll, _UNROLLED_BY_LLVM)

    @cached_property
    def run(self) -> np.ndarray:
        """Returns the steps for which a tile's sums stay in registers."""
        nest = self._nest
        outside = nest.last_where(~nest.reduces & ~self._in_tile)
        return nest.product(nest.reduces & (nest.places > outside[:, None]))

    @cached_property
    def operand_loads(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns a step's loads, those of them that gather, and the fewest of any operand."""
        nest = self._nest
        ragged = np.bitwise_count((self.vector_length % self._lanes).astype(int))
        pieces = self.vector_length // self._lanes + np.where(ragged > 1, 1.5 * ragged, ragged)
        each, gathered = [], np.zeros(len(nest.rows))
        for access in nest.loads:
            strides = nest.strides(access)
            elements = nest.product(self._in_tile & (strides > 0))
            along = np.where(self.vector_length > 1, strides[self._innermost], 0)
            gathers = (along != 0) & (along != 1)
            loads = np.where(along == 1, elements / self.vector_length * pieces, elements)
            each.append(np.where(gathers, _GATHER_LOADS * elements, loads))
            gathered += gathers * elements
        return np.sum(each, axis=0), gathered, np.min(each or [gathered], axis=0)

    @cached_property
    def spilled(self) -> np.ndarray:
        held = self.registers + self.operand_loads[2] + _SPARE_REGISTERS
        over = np.clip(held - self._cpu.registers, 0, self.registers)
        return np.where(self.is_unrolled, over, self.registers)

    @cached_property
    def core_cycles(self) -> np.ndarray:
        stage = self._nest.stage
        loads, _, _ = self.operand_loads
        arithmetic = self.registers * instructions(stage) / _PER_CYCLE
        step = np.maximum(arithmetic, (loads + self.spilled) / _PER_CYCLE) + 0.1 * loads
        step *= np.where(self._is_ragged, _RAGGED_COST, 1)
        step = np.maximum(step, GUARDED_CYCLES * self.tile * self._is_scalar)
        if stage.reduced:
            waiting = _SPILL_CYCLES * (self.spilled > 0) / self._unrolling.reduction_steps
            step = step + 0.7 * self.spilled + waiting
            step = np.maximum(step, _LATENCY_CYCLES) * self.live_share
            step = step + (2 * self.registers + _LOOP_CYCLES) / self.run + self._carrying_cycles
        else:
            step = np.maximum(step, self.registers)
        return np.asarray(step * stage.steps / self.tile)

    @property
    def _carrying_cycles(self) -> np.ndarray:
        """Returns what a step pays for long vectors of sums whose length is no power of two.

        LLVM carries those from one turn of a loop to the next an element at a time.
        """
        turn = self._unrolling.reduction_steps
        is_apart = (self.vector_length > self._lanes) & _is_odd(self.vector_length)
        return np.where(is_apart & (self.run > turn), _CARRIED_CYCLES * self.tile / turn, 0)

    @cached_property
    def traffic_bytes(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the bytes that come into L1, and into L2."""
        nest, cpu = self._nest, self._cpu
        footprints = sum(a.touched_bytes(nest.covered, CACHE_LINE_BYTES) for a in nest.accesses)
        assert isinstance(footprints, np.ndarray)
        occupied = sum(
            np.where(
                self._is_compact.get(access.tensor, np.array([False]))[:, None],
                access.touched_bytes(nest.covered, CACHE_LINE_BYTES),
                access.occupied_bytes(nest.covered, CACHE_LINE_BYTES, _L1_WAY_BYTES),
            )
            for access in nest.accesses
        )
        into_l1 = nest.traffic_bytes(
            footprints, np.asarray(occupied) <= _CACHE_SHARE * cpu.l1_bytes
        )
        into_l2 = nest.traffic_bytes(footprints, footprints <= _CACHE_SHARE * cpu.l2_bytes)
        return into_l1, into_l2 * (footprints[:, 0] > _CACHE_SHARE * cpu.l2_bytes)

    @cached_property
    def cycles(self) -> np.ndarray:
        into_l1, into_l2 = self.traffic_bytes
        memory = into_l1 / _L2_BYTES_A_CYCLE + into_l2 / L3_BYTES_A_CYCLE
        memory *= self._nest.stage.steps / self._nest.steps
        cycles = np.maximum(self.core_cycles, memory) + 0.3 * np.minimum(self.core_cycles, memory)
        if self._nest.block.is_factored:
            cycles += _LATENCY_CYCLES * self._nest.product(~self._nest.reduces)
        return np.asarray(cycles)

    @cached_property
    def unrolled(self) -> np.ndarray:
        """Returns the instructions that LLVM gets, which is one for each element of a gather."""
        unrolling = self._unrolling
        is_apart = (self.operand_loads[1] > 0) | unrolling.scatters
        is_apart |= self._is_scalar | self._is_ragged
        each = np.where(is_apart, unrolling.width, np.ceil(unrolling.width / self._lanes))
        return np.asarray(unrolling.statements * each)

    def guards_a_step(self, access: Access) -> np.ndarray:
        """Returns how often a step tests the guard of an operand that is inlined.

        An operand that is the same in every lane is tested once, for all the unrolled statements.
        """
        if self._nest.strides(access)[self._innermost]:
            return np.array(1)
        return np.asarray(self._unrolling.reads_a_step(access) * self.live_share)

    @cached_property
    def _is_scalar(self) -> np.ndarray:
        """Tells where it works on one lane at a time, as LLVM does to choose in an odd vector."""
        stage = self._nest.stage
        names = {name for value in stage.values for name in operations_of(value)}
        chooses = bool(stage.reduced and names & _CHOICES)
        return np.asarray(is_guarded(stage) | (chooses & _is_odd(self._unrolling.width)))

    @property
    def _is_ragged(self) -> np.ndarray:
        return _is_odd(self.vector_length % self._lanes)
