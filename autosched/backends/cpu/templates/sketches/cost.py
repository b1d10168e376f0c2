"""Estimates a sketch's time on a CPU, and computes the features of features/cpu_nest.json."""

from typing import Any

import numpy as np

from autosched.backends.cpu.templates.sketches.block_cost import (
    GUARDED_CYCLES,
    L3_BYTES_A_CYCLE,
    BlockCost,
    instructions,
    is_guarded,
)
from autosched.devices.cpu import Cpu
from autosched.devices.machine import Machine
from autosched.sketches.knobs import FIRST_LOOP, INLINED
from autosched.sketches.nest import Nest
from autosched.sketches.outline import UNROLL, Block
from autosched.sketches.placement import Placed, Placement
from autosched.sketches.space import NestCost
from autosched.spaces.space import Columns
from autosched.workloads.expression.terms import operations_of
from autosched.workloads.expression.workload import Expression, operation_count
from autosched.workloads.tensor import FLOAT32

_FORK_CYCLES = 2000
# Unrolled code fills the cache of instructions, and LLVM's time grows with its square.
_MOST_UNROLLED = 1200
_DOUBLING_STATEMENTS = 8000
_RULE_OPERATIONS_A_LANE = 0.5


def rule_cycles(expression: Expression, machine: Machine) -> float:
    """Returns an optimistic estimate for the schedule that a rule gives."""
    lanes = machine.device.lanes(FLOAT32)
    arithmetic = expression.flops / (_RULE_OPERATIONS_A_LANE * lanes)
    return float(arithmetic + expression.tensor_bytes / L3_BYTES_A_CYCLE) / machine.threads


def _block_costs(
    placement: Placement, placed: dict[Block, Placed], knobs: Columns, cpu: Cpu
) -> dict[Block, BlockCost]:
    is_compact = {
        each.nest.store.tensor: (each.location >= FIRST_LOOP) | bool(block.written_at)
        for block, each in placed.items()
    }
    is_inlined = {block.name: each.location == INLINED for block, each in placed.items()}
    spacings = {
        spacing: np.all([is_inlined[name] for name in spacing.sources], axis=0)
        for spacing in placement.spacings
    }
    main = placement.outline.expression.heaviest
    costs = {}
    for block, (nest, location, _) in placed.items():
        # TVM unrolls only a reduction, and what is computed in its loops.
        unroll = knobs[UNROLL] * (bool(nest.stage.reduced) | (location >= FIRST_LOOP))
        own_spacings = spacings if nest.stage is main else {}
        costs[block] = BlockCost(nest, unroll, is_compact, own_spacings, cpu)
    return costs


def _unrolled(placed: dict[Block, Placed], costs: dict[Block, BlockCost]) -> np.ndarray:
    return np.sum([costs[b].unrolled * (placed[b].location != INLINED) for b in placed], axis=0)


def builds_quickly(placement: Placement, knobs: Columns, cpu: Cpu) -> np.ndarray:
    placed = placement.placed(knobs)
    unrolled = _unrolled(placed, _block_costs(placement, placed, knobs, cpu))
    return np.asarray((unrolled <= _MOST_UNROLLED) | (knobs[UNROLL] == 0))


def sketch_cost(placement: Placement, knobs: Columns, machine: Machine) -> NestCost:
    outline, threads = placement.outline, machine.threads
    placed = placement.placed(knobs)
    costs = _block_costs(placement, placed, knobs, machine.device)
    tasks = {block: _tasks(placement, block, placed) for block in placed}
    shares = {}
    for block, (_, location, repeats) in placed.items():
        host = placement.hosts[block] or block
        inlined = _inlined_cycles(placement, block, placed, costs)
        own = np.where(location == INLINED, inlined, costs[block].cycles)
        is_inside = location >= INLINED
        speedup = _speedup(np.where(is_inside, tasks[host], tasks[block]), threads)
        forks = _FORK_CYCLES * ~is_inside * (threads > 1)
        shares[block] = own * repeats / speedup + forks

    main = outline.blocks[outline.expression.heaviest.name]
    nest, packing = placed[main].nest, outline.packing
    unpacking = nest.store.shape.prod() * bool(packing and packing.axes != list(nest.stage.axes))
    code_size = 1 + _unrolled(placed, costs) / _DOUBLING_STATEMENTS
    cycles = (sum(shares.values()) + unpacking) * code_size

    others = [each for block, each in placed.items() if block is not main]
    features = {
        "estimated_speed": operation_count(nest.stage) / cycles / threads,
        "unroll": knobs[UNROLL],
        "tasks_per_thread": tasks[main] / threads,
        "balance": _speedup(tasks[main], threads) / threads,
        "main_share": shares[main] / cycles,
        "most_repeats": np.max([each.repeats for each in others or [placed[main]]], axis=0),
        "inlined_blocks": sum(each.location == INLINED for each in others),
        "nested_blocks": sum(each.location >= FIRST_LOOP for each in others),
        "packed_tensors": len(packing.moved) if packing else 0,
    }
    return NestCost(cycles, features | _block_features(nest, costs[main], machine.device))


def _block_features(nest: Nest, cost: BlockCost, cpu: Cpu) -> dict[str, Any]:
    block, steps = nest.block, nest.stage.steps
    loads, gathered, _ = cost.operand_loads
    into_l1, into_l2 = cost.traffic_bytes
    cached = np.zeros(len(nest.rows))
    if block.written_at:
        inside = nest.covered[:, block.loops.index(block.written_at) + 1]
        cached = nest.store.spans(inside).prod(axis=-1)
    return {
        "vector_length": cost.vector_length,
        "used_lanes": cost.used_lanes,
        "accumulators": cost.registers / cpu.registers,
        "tile_statements": cost.statements,
        "spilled": cost.spilled / cost.registers,
        "loads_per_vector": loads / cost.registers,
        "gathered": gathered / cost.tile,
        "run": cost.run,
        "innermost_reduction": nest.at(nest.extents, nest.last_where(nest.reduces)),
        "unrolled": cost.unrolled,
        "unrolled_tiles": cost.unrolled / cost.registers,
        "core_cycles": cost.core_cycles / steps,
        "l2_traffic": into_l1 / steps,
        "l3_traffic": into_l2 / steps,
        "cached_results": cached,
        "cached_tiles": cached / cost.tile,
        "is_factored": block.is_factored,
        "instructions": instructions(nest.stage),
        "live_share": cost.live_share,
    }


def _inlined_cycles(
    placement: Placement, block: Block, placed: dict[Block, Placed], costs: dict[Block, BlockCost]
) -> np.ndarray:
    """Returns the cycles for one pass over a block whose work is done inside its consumer's."""
    assert block.stage
    if is_guarded(block.stage):
        each = GUARDED_CYCLES * _guards_a_step(placement, block, placed, costs)
    else:
        host = costs[placement.hosts[block] or block]
        each = host.registers / host.tile * instructions(block.stage) / 2
    # An inlined copy leaves its consumer to gather.
    is_copy = not any(map(operations_of, block.stage.values))
    return np.asarray((each + 0.5 * is_copy) * block.stage.steps)


def _guards_a_step(
    placement: Placement, block: Block, placed: dict[Block, Placed], costs: dict[Block, BlockCost]
) -> np.ndarray:
    """Follows an inlined block to its host. Any other consumer tests a guard at every step."""
    if len(placement.consumers[block]) != 1:
        return np.array(1)
    ((consumer, load),) = placement.consumers[block]
    if consumer is placement.hosts[block]:
        return costs[consumer].guards_a_step(load)
    further = _guards_a_step(placement, consumer, placed, costs)
    return np.where(placed[consumer].location == INLINED, further, 1)


def _tasks(placement: Placement, block: Block, placed: dict[Block, Placed]) -> np.ndarray:
    """Returns the steps of the outer loops that threads can share. Any other block ends them."""
    nest = placed[block].nest
    first_reduction = min(np.flatnonzero(nest.reduces), default=len(nest.places))
    last = np.full(len(nest.rows), first_reduction - 1)
    if block.written_at:
        last = np.minimum(last, block.loops.index(block.written_at))
    for other, (_, location, _) in placed.items():
        if placement.hosts[other] is block:
            last = np.where(location < FIRST_LOOP, last, np.minimum(last, location - FIRST_LOOP))
    return nest.product(nest.places <= last[:, None])


def _speedup(tasks: np.ndarray, threads: int) -> np.ndarray:
    return np.asarray(tasks / np.ceil(tasks / threads))
