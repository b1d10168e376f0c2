"""Holds the CPU's spaces of an expression."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from autosched.backends.cpu.templates.sketches.cost import (
    builds_quickly,
    rule_cycles,
    sketch_cost,
)
from autosched.backends.cpu.templates.sketches.unrolling import MOST_INNERMOST
from autosched.sketches.placement import Placement
from autosched.sketches.space import ExpressionSpace, NestCost, RuleSpace, SketchSpace
from autosched.spaces.program import Program, one_stage
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns

if TYPE_CHECKING:
    from autosched.sketches.generator import Rules

_JOBS_PER_THREAD = 16
_FEW_RESULTS = 64  # A product with no more results than this may also split its sum.
_UNROLL_STEPS = [0, 16, 64, 512]


@dataclass(frozen=True)
class ScheduledFunction:
    """Describes a stage that TVM's own pipeline lowers. Its buffers have their real shapes."""

    space: ExpressionSpace
    schedule: Schedule

    def lower(self) -> Any:
        return self.space.scheduled(self.schedule)


class _OnCpu(ExpressionSpace):
    def program(self, schedule: Schedule) -> Program:
        code = ScheduledFunction(self, schedule)
        return one_stage(code, self.workload.operands, self.workload.further_outputs)


class CpuSketches(_OnCpu, SketchSpace):
    template = "cpu.sketch"
    version = 2
    packs = True

    def rules(self) -> "Rules":
        """Returns MetaSchedule's rules for a CPU. Any number of threads gets the same sketches."""
        import tvm
        from tvm.s_tir.meta_schedule import postproc, schedule_rule

        from autosched.sketches.generator import Rules

        threads = self.machine.threads
        rules = [
            schedule_rule.InlineConstantScalars(),
            schedule_rule.AutoInline(
                into_producer=False,
                into_consumer=True,
                inline_const_tensor=True,
                disallow_if_then_else=True,
                require_injective=True,
                require_ordered=True,
                disallow_op=["tirx.exp"],
            ),
            schedule_rule.AddRFactor(_FEW_RESULTS, MOST_INNERMOST),
            schedule_rule.MultiLevelTiling(
                "SSRSRS",
                max_innermost_factor=MOST_INNERMOST,
                reuse_write=schedule_rule.ReuseType("may", [1, 2], "global"),
            ),
            schedule_rule.ParallelizeVectorizeUnroll(
                max_jobs_per_core=_JOBS_PER_THREAD * threads if threads > 1 else -1,
                max_vectorize_extent=MOST_INNERMOST,
                unroll_max_steps=_UNROLL_STEPS,
                unroll_explicit=True,
            ),
            schedule_rule.RandomComputeLocation(),
        ]
        finishing = [
            postproc.DisallowDynamicLoop(),
            postproc.RewriteParallelVectorizeUnroll(),
            postproc.RewriteReductionBlock(),
        ]
        target = tvm.target.Target(self.machine.device.tvm_target | {"num-cores": 1})
        return Rules(target, rules, finishing, packs=self.packs)

    def _fits(self, placement: Placement, knobs: Columns) -> np.ndarray:
        return builds_quickly(placement, knobs, self.machine.device)

    def _sketch_cost(self, placement: Placement, knobs: Columns) -> NestCost:
        return sketch_cost(placement, knobs, self.machine)


class CpuRule(_OnCpu, RuleSpace):
    template = "cpu.rule"
    version = 1

    def _cost(self, knobs: Columns) -> NestCost:
        return NestCost(np.array(rule_cycles(self.expression, self.machine)), {})

    def scheduled(self, schedule: Schedule) -> Any:
        from autosched.backends.cpu.fallback import schedule_generically
        from autosched.sketches.function import prim_func

        return schedule_generically(prim_func(self.expression), self.machine)
