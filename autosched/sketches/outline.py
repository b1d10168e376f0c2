"""Reads a sketch's trace into its knobs, and into loop nests whose extents are formulas of them.

Instructions that move no loop are passed over. A nest only guides the search, so one that is
read roughly can cost trials, and never a wrong result.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from autosched.sketches.knobs import Decision, Location, Option, Tile
from autosched.sketches.packing import Packing, copy_name, last
from autosched.spaces.space import Columns
from autosched.workloads.expression.terms import Index, Load, Stage
from autosched.workloads.expression.workload import Expression
from autosched.workloads.sizes import ceil_div

UNROLL = "unroll"

Extent = Callable[[Columns], Any]


@dataclass(eq=False)
class Loop:
    axes: tuple[str, ...]  # It runs over several of its stage's axes if they were fused.
    extent: Extent
    reduces: bool
    thread: str = ""  # What it is bound to on a GPU, such as `threadIdx.x`.


@dataclass(eq=False)
class Block:
    name: str
    stage: Stage | None = None  # A block that TVM added, such as a cache, has none.
    loops: list[Loop] = field(default_factory=list)
    is_tiled: bool = False
    is_inlined: bool = False
    is_factored: bool = False  # Whether its reduction ends in a second block.
    written_at: Loop | None = None  # The loop in which a cache or a consumer takes its results.
    staged_at: Loop | None = None  # The loop in which its operands go to shared memory.


@dataclass
class Outline:
    expression: Expression
    packing: Packing | None
    blocks: dict[str, Block]  # In order of execution.
    decisions: dict[int, Decision] = field(default_factory=dict)  # By instruction.

    @property
    def structure(self) -> list[Any]:
        """Returns what tells it from its function's other sketches, whatever their decisions."""
        return [
            (
                [(loop.axes, loop.reduces, loop.thread) for loop in block.loops],
                block.written_at and block.loops.index(block.written_at),
            )
            for block in self.blocks.values()
        ]

    def dimensions(self, tensor: str) -> list[int]:
        """Returns the tensor's dimensions in the order in which they lie, once it is packed."""
        rank = len(self.expression.tensors[tensor].shape)
        moved = dict(self.packing.moved) if self.packing else {}
        return last(moved[tensor], rank) if tensor in moved else list(range(rank))


def outline_of(
    expression: Expression,
    stage_names: Mapping[str, str],
    instructions: Sequence[Any],
    decisions: Sequence[Any],
    packing: Packing | None = None,
) -> Outline:
    """Reads a trace. `stage_names` has the stage of each block, by the function's name for it."""
    outline = Outline(expression, packing, _blocks(expression, packing))
    reader = _TraceReader(outline, stage_names, instructions, dict(map(tuple, decisions)))
    for place, (kind, *_) in enumerate(instructions):
        if kind == "EnterPostproc":
            break
        reader.read(place)
    return outline


def _blocks(expression: Expression, packing: Packing | None) -> dict[str, Block]:
    blocks = {}
    for stage in expression.stages:
        axes = list(stage.axes)
        if packing and stage is packing.stage:
            axes = packing.axes
            for tensor, place in packing.moved:
                if tensor in expression.inputs:
                    blocks[copy_name(tensor)] = _copy_block(expression, tensor, place)
        blocks[stage.name] = Block(stage.name, stage, _loops(stage, axes))
    return blocks


def _copy_block(expression: Expression, tensor: str, place: int) -> Block:
    shape = expression.tensors[tensor].shape
    axes = [f"i{number}" for number in range(len(shape))]
    stage = Stage((tensor,), shape, (Load(tensor, tuple(map(Index, axes))),))
    order = [axes[number] for number in last(place, len(shape))]
    return Block(copy_name(tensor), stage, _loops(stage, order))


def _loops(stage: Stage, axes: Sequence[str]) -> list[Loop]:
    return [Loop((axis,), _fixed(stage.axes[axis]), axis in stage.reduced_axes) for axis in axes]


def _fixed(size: int) -> Extent:
    return lambda _: size


@dataclass(frozen=True)
class _Loops:
    """Stands for one of the trace's loops, which is several of ours if TVM fused them."""

    block: Block
    members: tuple[Loop, ...] = ()


class _TraceReader:
    def __init__(
        self,
        outline: Outline,
        stage_names: Mapping[str, str],
        instructions: Sequence[Any],
        decisions: Mapping[int, Any],
    ) -> None:
        self._outline = outline
        self._stage_names = stage_names
        self._instructions = instructions
        self._decisions = decisions
        self._values: dict[str, Any] = {"None": None}
        self._place = 0
        self._readers: dict[str, Callable[..., Sequence[Any] | None]] = {
            "GetSBlock": self._get_block,
            "GetBlock": self._get_block,
            "GetLoops": self._get_loops,
            "SamplePerfectTile": self._sample_tile,
            "SampleCategorical": self._sample_option,
            "SampleComputeLocation": self._sample_location,
            "Split": self._split,
            "Fuse": self._fuse,
            "Reorder": self._reorder,
            "Bind": self._bind,
            "RFactor": self._rfactor,
            "ComputeInline": self._inline,
            "ReverseComputeInline": self._inline,
            "ComputeAt": self._compute_at,
            "ReverseComputeAt": self._reverse_compute_at,
        }

    def read(self, place: int) -> None:
        self._place = place
        kind, inputs, attributes, outputs = self._instructions[place]
        operands = [self._values.get(x, x) if isinstance(x, str) else x for x in inputs]
        reader = self._readers.get(kind)
        results = reader(operands, attributes) if reader else None
        if results is None:
            results = [self._unknown(kind, operands, attributes, n) for n in range(len(outputs))]
        self._values |= zip(outputs, results, strict=True)

    def _unknown(self, kind: str, operands: list[Any], attributes: list[Any], number: int) -> Any:
        """Returns a block that TVM added or looked up, named after the one that it came from."""
        origin = next((x for x in operands if isinstance(x, Block | _Loops)), Block("root"))
        origin = origin.block if isinstance(origin, _Loops) else origin
        if kind == "AddUnitLoop":
            return _Loops(origin)
        roles = {"CacheRead": f"read{attributes[0] if attributes else ''}", "GetProducers": "parts"}
        return Block(f"{origin.name}.{roles.get(kind, kind.lower())}{number or ''}")

    def _get_block(self, _: list[Any], attributes: list[Any]) -> list[Block]:
        blocks = self._outline.blocks
        name = self._stage_names.get(attributes[0], attributes[0])
        return [blocks.get(name) or Block(name)]

    def _get_loops(self, operands: list[Any], _: list[Any]) -> list[_Loops]:
        (block,) = operands
        count = len(self._instructions[self._place][3])
        if count != len(block.loops):
            return [_Loops(block)] * count
        return [_Loops(block, (loop,)) for loop in block.loops]

    def _sample_tile(self, operands: list[Any], attributes: list[Any]) -> list[Extent]:
        (loops,) = operands
        axes = "".join(axis for loop in loops.members for axis in loop.axes) or self._place
        parts, most_innermost = attributes
        extent = math.prod(self._decisions[self._place])
        tile = Tile(f"{loops.block.name}.{axes}", extent, parts, most_innermost)
        self._outline.decisions[self._place] = tile
        return [partial(tile.factor, part) for part in range(parts)]

    def _sample_option(self, _: list[Any], attributes: list[Any]) -> list[Extent]:
        option = Option(self._purpose(), tuple(map(int, attributes[0])))
        self._outline.decisions[self._place] = option
        return [lambda knobs: knobs[option.name]]

    def _purpose(self) -> str:
        """Names a sampled value after its first use."""
        (variable,) = self._instructions[self._place][3]
        for kind, inputs, attributes, _ in self._instructions[self._place + 1 :]:
            if variable in inputs:
                if kind == "Annotate" and UNROLL in attributes[0]:
                    return UNROLL
                subject = self._values.get(inputs[0])
                block = subject.block if isinstance(subject, _Loops) else subject
                owner = block.name if isinstance(block, Block) else f"step{self._place}"
                return f"{owner}.{'fetch' if kind == 'Annotate' else 'threads'}"
        return f"step{self._place}"

    def _sample_location(self, operands: list[Any], _: list[Any]) -> list[None]:
        self._outline.decisions[self._place] = Location(operands[0].name)
        return [None]

    def _split(self, operands: list[Any], _: list[Any]) -> list[_Loops]:
        whole, *factors = operands
        block, members = whole.block, whole.members
        if not members:
            return [_Loops(block)] * len(factors)
        known = [f if callable(f) else _fixed(int(f)) for f in factors if f is not None]

        def rest(knobs: Columns) -> Any:
            total = math.prod(loop.extent(knobs) for loop in members)
            return ceil_div(total, math.prod(factor(knobs) for factor in known))

        given = iter(known)
        axes = tuple(axis for loop in members for axis in loop.axes)
        parts = [
            Loop(axes, rest if f is None else next(given), members[0].reduces) for f in factors
        ]
        first = block.loops.index(members[0])
        block.loops[first : first + len(members)] = parts
        return [_Loops(block, (loop,)) for loop in parts]

    def _fuse(self, operands: list[Any], _: list[Any]) -> list[_Loops]:
        members = tuple(loop for loops in operands for loop in loops.members)
        return [_Loops(operands[0].block, members)]

    def _reorder(self, operands: list[Any], _: list[Any]) -> None:
        block = operands[0].block
        ordered = [loop for loops in operands for loop in loops.members]
        moving = iter(ordered)
        block.loops = [next(moving) if loop in ordered else loop for loop in block.loops]
        block.is_tiled = len({loop.axes for loop in ordered}) < len(ordered)

    def _bind(self, operands: list[Any], attributes: list[Any]) -> None:
        for loop in operands[0].members:
            loop.thread = attributes[0]

    def _rfactor(self, operands: list[Any], _: list[Any]) -> list[Block]:
        (loops,) = operands
        for loop in loops.members:
            loop.reduces = False
        loops.block.is_factored = True
        return [Block(f"{loops.block.name}.parts")]

    def _inline(self, operands: list[Any], _: list[Any]) -> None:
        operands[0].is_inlined = True

    def _compute_at(self, operands: list[Any], _: list[Any]) -> None:
        block, loops = operands
        if isinstance(loops, _Loops) and loops.members and not block.stage:
            loops.block.staged_at = loops.members[-1]

    def _reverse_compute_at(self, operands: list[Any], _: list[Any]) -> None:
        _, loops = operands
        if loops.members:
            loops.block.written_at = loops.members[-1]
