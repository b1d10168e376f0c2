"""Estimates a sketch's time on a GPU, and computes the features of features/cuda_nest.json."""

from functools import cached_property

import numpy as np

from autosched.devices.gpu import MOST_THREADS, Gpu
from autosched.sketches.nest import Nest
from autosched.sketches.outline import UNROLL
from autosched.sketches.placement import Placement
from autosched.sketches.space import NestCost
from autosched.spaces.space import Columns
from autosched.workloads.expression.terms import operations_of
from autosched.workloads.expression.workload import Expression

_MOST_VIRTUAL_THREADS = 8  # TVM refuses more.
_MOST_SUMS = 128  # More would spill, and take long to build.
_MOST_UNROLLED = 4096
_SECTOR_BYTES = 32
_L2_BYTES_A_CYCLE = 32  # For each SM.
_LAUNCH_CYCLES = 3000
_ROUND_CYCLES = 600  # A fetch from global memory, and two barriers.
_ISSUE_CYCLES = 2  # One warp alone starts an instruction this often.
_SHARED_LOAD_COST = 3  # A load from shared memory costs as much as so many operations.
_FETCH_INSTRUCTIONS = 12
_BASE_REGISTERS = 32
_USUAL_THREADS = 256
_SERIAL_STEP_CYCLES = 40
_RULE_SHARE_OF_PEAK = 0.05


def rule_cycles(expression: Expression, gpu: Gpu) -> float:
    """Returns an optimistic estimate for the schedule that a rule gives."""
    arithmetic = expression.flops / (_RULE_SHARE_OF_PEAK * 2 * gpu.sms * gpu.cores_per_sm)
    return _LAUNCH_CYCLES + arithmetic + expression.tensor_bytes / (_L2_BYTES_A_CYCLE * gpu.sms)


class _TiledCost:
    """Accounts for a block that is tiled over threads, with its operands in shared memory."""

    def __init__(self, nest: Nest, knobs: Columns, gpu: Gpu) -> None:
        self._nest = nest
        self._knobs = knobs
        self._gpu = gpu
        bound = np.array([*(loop.thread.partition(".")[0] for loop in nest.block.loops), ""])
        staged_at = nest.block.staged_at
        inside = nest.places > (nest.block.loops.index(staged_at) if staged_at else -1)
        self._in_round = (bound != "blockIdx") & (inside | ~nest.reduces)
        self._in_thread = np.isin(bound, ("", "vthread")) & ~nest.reduces
        self.blocks = nest.product(bound == "blockIdx")
        self.threads = nest.product(bound == "threadIdx")
        self.virtual_threads = nest.product(bound == "vthread")
        self.sums = nest.product(self._in_thread)
        self.rounds = nest.product(nest.reduces & ~inside)
        self.round_steps = nest.product(nest.reduces & inside)
        self._is_thread = bound == "threadIdx"

    @cached_property
    def _round(self) -> np.ndarray:
        return self._nest.covered_by(self._in_round)[:, 0]

    @cached_property
    def shared_bytes(self) -> np.ndarray:
        return np.sum([load.touched_bytes(self._round) for load in self._nest.loads], axis=0)

    @property
    def fits(self) -> np.ndarray:
        gpu = self._gpu
        results = self._nest.store.shape.prod()
        least_threads = gpu.warp_size if results > 2 * gpu.warp_size else 1
        return np.asarray(
            (self.threads >= least_threads)
            & (self.threads <= MOST_THREADS)
            & (self.virtual_threads <= _MOST_VIRTUAL_THREADS)
            & (self.sums <= _MOST_SUMS)
            & (self.threads * (self.sums + _BASE_REGISTERS) <= gpu.registers_per_sm)
            & (self.shared_bytes <= gpu.shared_bytes_per_block)
        )

    @cached_property
    def features(self) -> dict[str, np.ndarray]:
        nest, gpu = self._nest, self._gpu
        own = nest.covered_by(self._in_thread)[:, 0]
        loads = sum(load.spans(own).prod(axis=1) for load in nest.loads)
        operations = max(1, sum(len(operations_of(value)) for value in nest.stage.values) - 1)
        fetched = sum(load.touched_bytes(self._round, _SECTOR_BYTES) for load in nest.loads)
        fetches = np.ceil(self.shared_bytes / nest.store.itemsize / self.threads)
        step = operations * self.sums + _SHARED_LOAD_COST * loads
        instructions = self.round_steps * step + _FETCH_INSTRUCTIONS * fetches
        warps = np.ceil(self.threads / gpu.warp_size)
        limits = [
            gpu.threads_per_sm // (warps * gpu.warp_size),
            gpu.shared_bytes_per_sm // np.maximum(self.shared_bytes, 1),
            gpu.registers_per_sm // (self.threads * (self.sums + loads + _BASE_REGISTERS)),
        ]
        resident = np.clip(np.min(limits, axis=0), 1, gpu.blocks_per_sm)
        busiest = np.ceil(self.blocks / gpu.sms)
        active = np.minimum(resident, busiest)
        throughput = np.maximum(
            instructions * warps * gpu.warp_size / gpu.cores_per_sm, fetched / _L2_BYTES_A_CYCLE
        )
        latency = _ROUND_CYCLES + _ISSUE_CYCLES * instructions
        cycles = self.rounds * (busiest * throughput + busiest / active * latency / 2)
        unroll = self._knobs[UNROLL]
        unrolled = np.minimum(unroll, self.sums * self.round_steps)
        is_rolled = unroll < self.sums / self.virtual_threads
        last_thread = nest.last_where(self._is_thread)
        return {
            "cycles": cycles * (1 + 0.1 * is_rolled),
            "warps": warps,
            "full_lanes": self.threads / (warps * gpu.warp_size),
            "blocks_per_sm": self.blocks / gpu.sms,
            "occupancy": active * warps * gpu.warp_size / gpu.threads_per_sm,
            "virtual_threads": self.virtual_threads,
            "accumulators": self.sums,
            "shared_loads_per_sum": loads / self.sums,
            "shared_memory": self.shared_bytes / gpu.shared_bytes_per_sm,
            "rounds": self.rounds,
            "round_steps": self.round_steps,
            "fetches": fetches,
            "coalescing": self.shared_bytes / fetched,
            "neighbouring_threads": nest.at(nest.extents, last_thread),
            "innermost_extent": nest.extents[:, -2],
            "latency_bound": latency / (active * throughput),
            "unrolled": np.minimum(unrolled, _MOST_UNROLLED),
        }


def _untiled_features(nest: Nest, knobs: Columns, gpu: Gpu) -> dict[str, np.ndarray]:
    """Accounts for a block with a thread for each result, or a team of them for a reduction."""
    is_team = np.array([*(loop.reduces and bool(loop.thread) for loop in nest.block.loops), False])
    team = nest.product(is_team)
    results = nest.store.shape.prod()
    serial = np.ceil(nest.stage.steps / results / team)
    waves = np.ceil(results * team / (gpu.sms * gpu.threads_per_sm))
    moved = sum(access.touched_bytes(nest.covered[:, 0]) for access in nest.accesses)
    threads = knobs.get(f"{nest.block.name}.threads", np.array(_USUAL_THREADS))
    return {
        "cycles": waves * serial * _SERIAL_STEP_CYCLES + moved / (_L2_BYTES_A_CYCLE * gpu.sms),
        "warps": np.ceil(threads / gpu.warp_size),
        "blocks_per_sm": results * team / threads / gpu.sms,
        "round_steps": serial,
    }


def fits(placement: Placement, knobs: Columns, gpu: Gpu) -> np.ndarray:
    nests = placement.nests(knobs).values()
    tiled = [_TiledCost(nest, knobs, gpu).fits for nest in nests if nest.block.is_tiled]
    return np.asarray(np.all(tiled, axis=0))


def sketch_cost(placement: Placement, knobs: Columns, gpu: Gpu) -> NestCost:
    outline = placement.outline
    by_block = {
        block.name: _TiledCost(nest, knobs, gpu).features
        if block.is_tiled
        else _untiled_features(nest, knobs, gpu)
        for block, nest in placement.nests(knobs).items()
        if not block.is_inlined or block.stage is outline.expression.heaviest
    }
    cycles = np.sum([_LAUNCH_CYCLES + each["cycles"] for each in by_block.values()], axis=0)
    main = outline.expression.heaviest.name
    peak_cycles = outline.expression.flops / (2 * gpu.sms * gpu.cores_per_sm)
    features = by_block[main] | {
        "estimated_speed": peak_cycles / cycles,
        "main_share": by_block[main]["cycles"] / cycles,
        "unroll": knobs[UNROLL],
    }
    widths = [knobs[name] for name in knobs if name.startswith(main) and name.endswith(".fetch")]
    features |= zip(("first_fetch_width", "second_fetch_width"), widths, strict=False)
    return NestCost(cycles, features)
