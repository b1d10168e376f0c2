"""Gives every kernel of a Relax module a schedule, and keeps account of where each came from."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tvm import relax, tirx

from autosched.backends.models import Scheduled
from autosched.backends.registry import backend_of
from autosched.compile.writer import ModuleWriter, has_root_block, sealed
from autosched.db.decisions import decision_key, recall_decision
from autosched.graph.builder import constant
from autosched.graph.generic import Generic
from autosched.graph.kernels import find_kernels
from autosched.graph.nodes import KernelCall, Node, Value, runs_of
from autosched.graph.plan import count_workloads, smaller_stand_ins
from autosched.lookup.choose import Choice, Lookup, Source, default_choice
from autosched.measure.records import NEGLIGIBLE_SHARE
from autosched.sketches.space import SketchSpace
from autosched.spaces.nans import with_nans_kept
from autosched.spaces.program import SKETCHED, Program
from autosched.workloads.base import Workload
from autosched.workloads.ranges import UPPER_BOUNDS
from autosched.workloads.stand_ins import has_fixed_sizes, stand_ins
from autosched.workloads.unfused import unfused


@dataclass(frozen=True)
class Rewritten:
    module: Any
    counts: Counter[Workload]
    choices: dict[Workload, Choice]
    owners: dict[str, Workload]  # The workload of each stage's function, by its name.
    generic: Counter[str]  # Calls of the functions that no template serves.
    tunable: set[Workload]
    smaller_stand_ins: set[Workload]


class Rewriter:
    """Plans once, and writes the module for any choice of schedules."""

    def __init__(
        self, module: Any, lookup: Lookup, *, own_functions: bool = False, only_tuned: bool = False
    ) -> None:
        """With `only_tuned`, all but the tuned products and expressions is left as it is."""
        self._own_functions = own_functions
        self._only_tuned = only_tuned
        self._lookup = lookup
        self._builder = backend_of(lookup.machine).model_builder(lookup.machine)
        self._kernels = find_kernels(
            module,
            lookup.machine,
            own_functions=own_functions,
            only=self._is_tuned if only_tuned else None,
        )
        self.counts = self._kernels.counts

    def _is_tuned(self, workload: Workload) -> bool:
        return self._lookup.choose(workload).source is Source.TUNED

    def dropped_fusions(self) -> list[Workload]:
        """Returns the fused workloads that the guard has found slower than their parts."""
        lookup = self._lookup
        return [
            workload
            for workload in self.counts
            if unfused(workload)
            and recall_decision(lookup.store, lookup.machine, fusion_key(lookup.choose(workload)))
        ]

    def rewrite(self, choose: Callable[[Workload], Choice]) -> Rewritten:
        dropped = self.dropped_fusions()
        kernels = self._kernels
        plans = {block: _without(dropped, nodes) for block, nodes in kernels.plans.items()}
        counts = count_workloads(plans) + kernels.expression_counts
        choices = {workload: choose(workload) for workload in counts}
        writer = ModuleWriter(kernels.module, plans, partial(self._program, choices))
        module = writer.write()
        owners = dict(writer.owners)
        for name, function in kernels.functions.items():
            owners[name] = function.reading.expression
            module[name] = self._scheduled(module[name], function, choices[owners[name]])
        generic = Counter[str]()
        if not self._only_tuned:
            module = relax.transform.LegalizeOps()(module)
            # Reshapes become views here, which spares them a function.
            module = relax.transform.RewriteDataflowReshape()(module)
            module = relax.transform.DeadCodeElimination()(module)
            generic = _calls(module, skip=owners)
        if not self._own_functions and UPPER_BOUNDS in module["main"].attrs:
            # Else TVM's allocator would keep a block for each size of output that it has seen.
            module["main"] = module["main"].with_attr("relax.memory_plan_dynamic_func_output", True)
        for name in generic:
            if not module[name].attrs.get("tirx.is_scheduled") and has_root_block(module[name]):
                module[name] = sealed(self._builder.schedule_generically(module[name]))
        return Rewritten(
            module=module,
            counts=counts,
            choices=choices,
            owners=owners,
            generic=generic,
            tunable=self._tunable(counts),
            smaller_stand_ins=smaller_stand_ins(plans),
        )

    def _program(self, choices: Mapping[Workload, Choice], workload: Workload) -> Program:
        if has_fixed_sizes(workload):
            return choices[workload].space.program(choices[workload].schedule)

        def scheduled(stand_in: Workload) -> Scheduled:
            choice = choices[stand_in]
            if isinstance(choice.space, SketchSpace):  # It is no stage that a loop can hold.
                choice = default_choice(stand_in, self._lookup.machine)
            return choice.space, choice.schedule

        return self._builder.ranged_program(workload, scheduled)

    def _scheduled(self, function: Any, generic: Generic, choice: Choice) -> Any:
        """Returns the function with the choice's sketch, or else scheduled by rule."""
        space, reading = choice.space, generic.reading
        if not isinstance(space, SketchSpace):
            return sealed(self._builder.schedule_generically(function))
        scheduled = space.scheduled(choice.schedule)
        if not generic.is_called:  # A user's own function keeps its meaning.
            scheduled = with_nans_kept(scheduled, in_reductions=self._builder.reductions_keep_nans)
        names = [*reading.expression.inputs, *reading.expression.outputs]
        parameters = [scheduled.params[names.index(name)] for name in reading.parameters]
        reordered = tirx.PrimFunc(parameters, scheduled.body, attrs=scheduled.attrs)
        return sealed(reordered).with_attr(SKETCHED, True)

    def _tunable(self, workloads: Collection[Workload]) -> set[Workload]:
        """Returns the products, and the memory-bound kernels that have a share of the plan's time.

        The plan is what `tune` lists. The tail of a dropped fusion is not in it, and no stored
        decision changes it, so a compile cannot make the next one's `--strict` fail.
        """
        cycles = {w: n * self._lookup.choose(w).estimated_cycles for w, n in self.counts.items()}
        least = NEGLIGIBLE_SHARE * sum(cycles.values())
        return {w for w in workloads if not w.memory_bound or (w in cycles and cycles[w] >= least)}


def fusion_key(choice: Choice) -> str:
    return decision_key("drop fusion", choice.space.workload.line, choice.schedule.as_dict())


def _without(fusions: Collection[Workload], nodes: list[Node]) -> list[Node]:
    """Returns the nodes, with each of these fusions split into its product and its tail."""
    split: list[Node] = []
    for node in nodes:
        if isinstance(node, KernelCall) and stand_ins(node.workload)[-1] in fusions:
            split += _apart(node)
        else:
            split.append(node)
    return split


def _apart(call: KernelCall) -> list[KernelCall]:
    """Returns the product and the tail of a fused call, or the call if it cannot be split."""
    parts = unfused(call.workload)
    if not parts:
        return [call]
    product, tail, scalars = parts
    operands = dict(call.operands)
    residual = [operands.pop("residual")] if "residual" in operands else []
    # A constant residual needs a layout, which the elementwise tail knows nothing of.
    if any(value.constant is not None for value in residual):
        return [call]
    between = Value(call.output.shape, call.output.dtype)
    constants = [constant(np.array([scalar]), tail.dtype) for scalar in scalars]
    tail_operands = dict(zip(tail.inputs, [between, *residual, *constants], strict=True))
    first = KernelCall(between, product, operands, call.runs)
    return [first, KernelCall(call.output, tail, tail_operands, call.runs)]


def _calls(module: Any, skip: Mapping[str, Any]) -> Counter[str]:
    calls: Counter[str] = Counter()

    def count(runs: int, expression: Any) -> None:
        if isinstance(expression, relax.Call) and expression.args:
            callee = expression.args[0]
            if isinstance(callee, relax.GlobalVar) and isinstance(module[callee], tirx.PrimFunc):
                calls[callee.name_hint] += 0 if callee.name_hint in skip else runs

    for _, function in module.functions_items():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, partial(count, runs_of(function)))
    return +calls  # This drops the skipped functions, whose counts are zero.
