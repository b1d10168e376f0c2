"""Holds the GPU's spaces of an expression."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from autosched.backends.cuda.templates.sketches.cost import fits, rule_cycles, sketch_cost
from autosched.devices.machine import Machine
from autosched.sketches.placement import Placement
from autosched.sketches.space import ExpressionSpace, NestCost, RuleSpace, SketchSpace
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns
from autosched.workloads.base import Workload
from autosched.workloads.expression.terms import TYPE_NAMES
from autosched.workloads.expression.workload import Expression

if TYPE_CHECKING:
    from autosched.sketches.generator import Rules

_KEPT_PROGRAMS = 256
_NEED_HEADERS = {"float16", "bfloat16"}  # NVRTC knows these types only beside a CUDA toolkit.


@lru_cache(_KEPT_PROGRAMS)
def _program(space: ExpressionSpace, schedule: Schedule) -> Program:
    from autosched.backends.cuda.templates.sketches.lowering import lowered_program

    return lowered_program(space.scheduled(schedule), space.expression, space.machine.device)


class _OnCuda(ExpressionSpace):
    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        if not isinstance(workload, Expression):
            return False
        types = {TYPE_NAMES[tensor.dtype] for tensor in workload.tensors.values()}
        return not any(name in types or f"{name}(" in workload.line for name in _NEED_HEADERS)

    def program(self, schedule: Schedule) -> Program:
        return _program(self, schedule)


class CudaSketches(_OnCuda, SketchSpace):
    template = "cuda.sketch"
    version = 2

    def rules(self) -> "Rules":
        """Returns MetaSchedule's rules for a GPU without tensor cores."""
        import tvm
        from tvm.s_tir.meta_schedule import postproc, schedule_rule

        from autosched.sketches.generator import Rules

        # The first would follow a block's own annotation, which is no part of its expression.
        _, *rules = schedule_rule.ScheduleRule.create("cuda")
        # From sm_80 on, TVM adds pipelined sketches. Without them, all cards have the same ones.
        target = tvm.target.Target(self.machine.device.tvm_target | {"arch": "sm_70"})
        return Rules(target, rules, list(postproc.Postproc.create("cuda")))

    def _fits(self, placement: Placement, knobs: Columns) -> np.ndarray:
        return fits(placement, knobs, self.machine.device)

    def _sketch_cost(self, placement: Placement, knobs: Columns) -> NestCost:
        return sketch_cost(placement, knobs, self.machine.device)


class CudaRule(_OnCuda, RuleSpace):
    template = "cuda.rule"
    version = 1

    def _cost(self, knobs: Columns) -> NestCost:
        return NestCost(np.array(rule_cycles(self.expression, self.machine.device)), {})

    def scheduled(self, schedule: Schedule) -> Any:
        from autosched.backends.cuda.fallback import schedule_generically
        from autosched.sketches.function import prim_func

        return schedule_generically(prim_func(self.expression), self.machine)
