"""Finds the kernels of a Relax module: those of templates, and expressions that take a share."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import relax

from autosched.devices.machine import Machine
from autosched.graph.attention import has_fused_attention
from autosched.graph.generic import Generic, find_generics, is_named_as_product, with_replacements
from autosched.graph.isolation import Chains, called_function, module_of, operator_name
from autosched.graph.masks import with_float_masks
from autosched.graph.nodes import Foreign, KernelCall, Node
from autosched.graph.plan import count_workloads, plan_module, prepare_module
from autosched.lookup.choose import default_choice
from autosched.measure.records import NEGLIGIBLE_SHARE
from autosched.workloads.base import Workload
from autosched.workloads.stand_ins import stand_ins

_LEAST_CYCLES = 50_000  # Tuning any but a product that takes fewer saves next to nothing.
_PRODUCTS = ("relax.nn.conv2d", "relax.matmul")


@dataclass(frozen=True)
class Kernels:
    module: Any
    plans: dict[Any, list[Node]]
    functions: dict[str, Generic]  # Each function that is tuned as an expression, by its name.
    unreadable: dict[str, str]  # Why each other function that the module calls cannot be.

    @property
    def expression_counts(self) -> Counter[Workload]:
        nodes = (node for plan in self.plans.values() for node in plan if isinstance(node, Foreign))
        calls = (node.binding.value for node in nodes if operator_name(node.binding))
        names = (found.name for call in calls if (found := called_function(self.module, call)))
        return Counter(self.functions[n].reading.expression for n in names if n in self.functions)

    @property
    def counts(self) -> Counter[Workload]:
        return count_workloads(self.plans) + self.expression_counts


def find_kernels(
    module: Any,
    machine: Machine,
    *,
    own_functions: bool = False,
    templates: bool = True,
    only: Callable[[Workload], bool] | None = None,
) -> Kernels:
    """Plans the module. With `own_functions`, every PrimFunc in it counts, whatever its share.

    Without `templates`, a function that is a product stays an expression.
    With `only`, the products and expressions that it rejects stay as they are, as does all else.
    """
    module = prepare_module(module)
    if has_fused_attention(machine) and not only:
        module = with_float_masks(module)
    plans = plan_module(module, machine)
    unreadable: dict[str, str] = {}
    generics = list(find_generics(module, plans, machine, unreadable.__setitem__))
    functions: dict[str, Generic] = {}
    if generics:
        products = {
            generic: _products_in(generic, machine) if templates else [] for generic in generics
        }
        raised = [g for g in generics if products[g] and all(map(only or bool, products[g]))]
        others = [generic for generic in generics if not products[generic]]
        fused = _worth_tuning(others, plans, machine, own_functions=own_functions)
        fused = [generic for generic in fused if not only or only(generic.reading.expression)]
        if raised or fused:
            module, functions = with_replacements(module, raised, fused)
            module = prepare_module(module)
            plans = plan_module(module, machine)
    if only:
        plans = plan_module(module, machine, only=_product_variables(plans, only))
    return Kernels(module, plans, functions, unreadable)


def _products_in(generic: Generic, machine: Machine) -> list[Workload]:
    """Returns the products that stand for it, or none unless templates serve all of it."""
    arguments = [relax.Var("operand", argument.ty) for argument in generic.call.arguments]
    if (result := generic.as_operators(arguments)) is None:
        return []
    plans = plan_module(prepare_module(module_of(arguments, result)), machine)
    nodes = [node for plan in plans.values() for node in plan]
    if any(isinstance(node, Foreign) and operator_name(node.binding) for node in nodes):
        return []
    calls = (node for node in nodes if isinstance(node, KernelCall))
    return [call.workload for call in calls if not call.workload.memory_bound]


def _worth_tuning(
    generics: list[Generic], plans: dict[Any, list[Node]], machine: Machine, *, own_functions: bool
) -> list[Generic]:
    """Returns those that take a real share, by estimates that no record can change."""
    counts = count_workloads(plans) + Counter(generic.reading.expression for generic in generics)
    cycles = {w: n * default_choice(w, machine).estimated_cycles for w, n in counts.items()}
    least = NEGLIGIBLE_SHARE * sum(cycles.values())

    def matters(generic: Generic) -> bool:
        floor = 0 if is_named_as_product(generic.call.name) else _LEAST_CYCLES
        return cycles[generic.reading.expression] >= max(least, floor)

    return [g for g in generics if (own_functions and g.is_called) or matters(g)]


def _product_variables(
    plans: dict[Any, list[Node]], wanted: Callable[[Workload], bool]
) -> set[Any]:
    """Returns the variables of the wanted products and their epilogues, and of constant work."""
    variables: set[Any] = set()
    for block, nodes in plans.items():
        calls = (node for node in nodes if isinstance(node, KernelCall))
        ends = {
            call.output.origin
            for call in calls
            if not call.workload.memory_bound and wanted(stand_ins(call.workload)[-1])
        }
        chains = Chains(block)
        constant: set[Any] = set()
        for binding in block.bindings:
            if constant.issuperset(relax.analysis.free_vars(binding.value)):
                constant.add(binding.var)
            if operator_name(binding) in _PRODUCTS:
                chain = [link.var for link in chains.starting_at(binding)]
                fused = (place + 1 for place, variable in enumerate(chain) if variable in ends)
                variables.update(chain[: next(fused, 0)])
        variables |= constant
    return variables
