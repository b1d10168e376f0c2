"""Gives every kernel of a Relax module a schedule, and keeps account of where each came from."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax, tirx

from autosched.backends.registry import backend_of
from autosched.compile.writer import OPAQUE_PATTERN, ModuleWriter
from autosched.db.decisions import decision_key, recall_decision
from autosched.graph.builder import constant
from autosched.graph.nodes import KernelCall, Node, Value
from autosched.graph.plan import count_workloads, plan_module, prepare_module
from autosched.lookup.choose import Choice, Lookup
from autosched.measure.records import NEGLIGIBLE_SHARE
from autosched.workloads.base import Workload
from autosched.workloads.unfused import unfused


@dataclass(frozen=True)
class Rewritten:
    module: Any
    counts: Counter[Workload]
    choices: dict[Workload, Choice]
    owners: dict[str, Workload]  # By the name of each stage's function.
    generic: Counter[str]  # Calls of the functions that no template serves.
    tunable: set[Workload]


class Rewriter:
    """Plans once, and writes the module for any choice of schedules."""

    def __init__(self, module: Any, lookup: Lookup) -> None:
        self._module, self._lookup = prepare_module(module), lookup
        self._builder = backend_of(lookup.machine).model_builder(lookup.machine)
        self._plans = plan_module(self._module, lookup.machine)
        self.counts = count_workloads(self._plans)

    def dropped_fusions(self) -> list[Workload]:
        """Those that the guard has found slower than their parts."""
        lookup = self._lookup
        return [
            workload
            for workload in self.counts
            if unfused(workload)
            and recall_decision(lookup.store, lookup.machine, fusion_key(lookup.choose(workload)))
        ]

    def rewrite(self, choose: Callable[[Workload], Choice]) -> Rewritten:
        dropped = self.dropped_fusions()
        plans = {block: _without(dropped, nodes) for block, nodes in self._plans.items()}
        counts = count_workloads(plans)
        choices = {workload: choose(workload) for workload in counts}
        writer = ModuleWriter(self._module, plans, choices)
        module = relax.transform.LegalizeOps()(writer.write())
        # Reshapes become views here, which spares them a function.
        module = relax.transform.RewriteDataflowReshape()(module)
        module = relax.transform.DeadCodeElimination()(module)
        generic = _calls(module, skip=writer.owners)
        for name in generic:
            function = module[name]
            if not function.attrs.get("tirx.is_scheduled") and _has_root_block(function):
                scheduled = self._builder.schedule_generically(function)
                marks = {"tirx.is_scheduled": True, "op_pattern": OPAQUE_PATTERN}
                module[name] = scheduled.without_attr("global_symbol").with_attr(marks)
        return Rewritten(module, counts, choices, writer.owners, generic, self._tunable(counts))

    def _tunable(self, workloads: Collection[Workload]) -> set[Workload]:
        """Returns the products, and the light kernels that have a share of the plan's time.

        The plan is what `tune` lists. The tail of a dropped fusion is not in it, and no stored
        decision changes it, so a compile cannot make the next one's `--strict` fail.
        """
        cycles = {w: n * self._lookup.choose(w).estimated_cycles for w, n in self.counts.items()}
        least = NEGLIGIBLE_SHARE * sum(cycles.values())
        return {w for w in workloads if not w.memory_bound or (w in cycles and cycles[w] >= least)}


def fusion_key(choice: Choice) -> str:
    return decision_key("drop fusion", choice.space.workload.line, choice.schedule.as_dict())


def _without(fusions: Collection[Workload], nodes: list[Node]) -> list[Node]:
    split: list[Node] = []
    for node in nodes:
        if (
            isinstance(node, KernelCall)
            and node.workload in fusions
            and (parts := unfused(node.workload))
        ):
            product, tail, constants = parts
            operands, between = dict(node.operands), Value(node.output.shape, node.output.dtype)
            residual = [operands.pop("residual")] if "residual" in operands else []
            # A constant residual needs a layout, which the elementwise tail knows nothing of.
            if all(value.constant is None for value in residual):
                values = [
                    between,
                    *residual,
                    *(constant(np.array([x]), tail.dtype) for x in constants),
                ]
                split.append(KernelCall(between, product, operands))
                node = KernelCall(node.output, tail, dict(zip(tail.inputs, values, strict=True)))
        split.append(node)
    return split


def _calls(module: Any, skip: Mapping[str, Any]) -> Counter[str]:
    calls: Counter[str] = Counter()

    def count(expression: Any) -> None:
        if isinstance(expression, relax.Call) and expression.args:
            callee = expression.args[0]
            if isinstance(callee, relax.GlobalVar) and isinstance(module[callee], tirx.PrimFunc):
                calls[callee.name_hint] += callee.name_hint not in skip

    for _, function in module.functions_items():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, count)
    return +calls


def _has_root_block(function: Any) -> bool:
    return getattr(getattr(function.body, "block", None), "name_hint", None) == "root"
