"""Asks TVM's design-space generator for a function's sketches, and replays their decisions."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule

from autosched.errors import BuildError
from autosched.sketches.outline import Outline, outline_of
from autosched.sketches.packing import Packing, pack, packings_of, permutation
from autosched.sketches.reader import read_function
from autosched.workloads.sizes import ceil_div

_MOST_SKETCHES = 16  # Each reduction triples their number.
_SEED = 1
# It cannot stage an operand whose indices are read from a tensor.
_TILING = meta_schedule.schedule_rule.MultiLevelTiling
# It fails on some reductions that feed another.
_TEAMS = meta_schedule.schedule_rule.CrossThreadReduction
_RULES_TO_LEAVE_OUT = (), (_TILING,), (_TEAMS,), (_TILING, _TEAMS)


@dataclass(frozen=True)
class Rules:
    """Holds what a back end tells TVM's generator."""

    target: Any
    schedule_rules: Sequence[Any]
    postprocs: Sequence[Any]
    packs: bool = False  # Whether sketches are also made of the function's packings.


@dataclass(frozen=True)
class Sketch:
    packing: Packing | None
    instructions: list[Any]  # The trace, as TVM writes it to JSON.
    outline: Outline


class DesignSpace:
    def __init__(self, function: Any, rules: Rules) -> None:
        self.reading = read_function(function)
        self._module = tvm.IRModule({"main": function})
        for left_out in _RULES_TO_LEAVE_OUT:
            try:
                self._begin(rules, [r for r in rules.schedule_rules if not isinstance(r, left_out)])
                break
            except (RuntimeError, IndexError):
                if left_out is _RULES_TO_LEAVE_OUT[-1]:
                    raise
        for packing in packings_of(self.reading.expression) if rules.packs else ():
            with suppress(s_tir.ScheduleError, RuntimeError):
                self.sketches += self._sketches_of(packing)

    def _begin(self, rules: Rules, schedule_rules: Sequence[Any]) -> None:
        self._generator = meta_schedule.space_generator.PostOrderApply(
            sch_rules=list(schedule_rules), postprocs=list(rules.postprocs), mutator_probs={}
        )
        # TuneContext's constructor would import TVM's tensor intrinsics, which takes many seconds.
        self._context = tvm.get_global_func("s_tir.meta_schedule.TuneContext")(
            self._module, rules.target, self._generator, None, "main", 1, _SEED, None
        )
        tvm.get_global_func("s_tir.meta_schedule.TuneContextInitialize")(self._context)
        self.sketches = self._sketches_of(None)

    def _sketches_of(self, packing: Packing | None) -> list[Sketch]:
        prepared, names = self._prepared(packing)
        found = self._generator.generate_design_space(prepared.mod)
        stride = ceil_div(len(found), _MOST_SKETCHES)
        sketches = []
        for schedule in list(found)[::stride]:
            instructions, decisions = plain(schedule.trace.simplified(True).as_json())
            outline = outline_of(self.reading.expression, names, instructions, decisions, packing)
            sketches.append(Sketch(packing, instructions, outline))
        return sketches

    def _prepared(self, packing: Packing | None) -> tuple[Any, dict[str, str]]:
        """Orders the loops as the expression does, and packs. Returns our names of blocks too."""
        names = self.reading.stage_names
        schedule = s_tir.Schedule(self._module, seed=_SEED, error_render_level="fast")
        for stage in self.reading.expression.stages:
            block = self.reading.blocks[stage.name]
            wanted = tuple(stage.axes)
            if sorted(block.axes) == sorted(wanted) and not block.axes == block.loops == wanted:
                order = [block.axes.index(axis) for axis in wanted]
                schedule.transform_block_layout(schedule.get_sblock(block.name), permutation(order))
        if packing:
            packed = self.reading.blocks[packing.stage.name]
            names |= pack(schedule, packing, packed.name, self.reading.parameters)
        return schedule, names

    def replay(self, knobs: Mapping[str, int]) -> Any:
        """Returns TVM's schedule for these knobs, ready to build. Its trace holds every step."""
        sketch = self.sketches[knobs["sketch"]]
        decisions = [[place, d.decision(knobs)] for place, d in sketch.outline.decisions.items()]
        try:
            schedule, _ = self._prepared(sketch.packing)
            s_tir.Trace.apply_json_to_schedule([sketch.instructions, decisions], schedule)
            schedule.enter_postproc()
            for postproc in self._generator.postprocs:
                if not postproc.apply(schedule):
                    raise BuildError(f"TVM's {type(postproc).__name__} refuses it")
        except (s_tir.ScheduleError, RuntimeError, ValueError) as error:
            raise BuildError(f"TVM cannot apply it: {' '.join(str(error).split())}") from None
        return schedule


def plain(value: Any) -> Any:
    """Returns TVM's JSON with Python's own lists, strings and numbers."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Sequence):
        return list(map(plain, value))
    return value.value if isinstance(value, tvm.tirx.IntImm | tvm.tirx.FloatImm) else value
