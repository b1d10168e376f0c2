"""Finds, among what no template's reader took, the products and the expressions worth tuning."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from autosched.backends.registry import is_served
from autosched.devices.machine import Machine
from autosched.errors import InputError
from autosched.graph.isolation import Chains, Isolated, called_function, isolated, operator_name
from autosched.graph.nodes import Foreign, Node
from autosched.graph.raising import as_operators
from autosched.sketches.reader import read_function
from autosched.sketches.reading import Reading

_VIEWS = {f"relax.{name}" for name in ("reshape", "flatten", "squeeze", "expand_dims")}
_PRODUCTS = ("conv", "matmul", "einsum")
_LEAST_ELEMENTS = 4096  # Any other operator that touches fewer is not even looked at.


@dataclass(frozen=True, eq=False)
class Generic:
    """Describes bindings that one function computes, which reads as an expression."""

    chain: list[Any]
    call: Isolated
    reading: Reading

    @property
    def is_called(self) -> bool:
        """Tells whether the module came with this function."""
        return operator_name(self.chain[0]) == "relax.call_tir"

    def as_operators(self, arguments: list[Any] | None = None) -> Any:
        """Returns its result in Relax's operators, or None if it is no product."""
        names = self.reading.parameters
        inputs = dict(zip(names, arguments or self.call.arguments, strict=False))
        expression = self.reading.expression
        if (outputs := as_operators(expression, inputs)) is None:
            return None
        by_name = dict(zip(expression.outputs, outputs, strict=True))
        results = [by_name[name] for name in names[len(inputs) :]]
        return relax.Tuple(results) if len(results) > 1 else results[0]


def find_generics(
    module: Any,
    plans: Mapping[Any, list[Node]],
    machine: Machine,
    on_unreadable: Callable[[str, str], None],
) -> Iterator[Generic]:
    """Yields them in order. `on_unreadable` hears of each called function that is none, and why."""
    readings: dict[int, Reading | None] = {}

    def read(call: Isolated, *, is_called: bool) -> Reading | None:
        key = tvm_ffi.structural_hash(call.function)
        if key not in readings:
            try:
                readings[key] = read_function(call.function)
            except InputError as error:
                readings[key] = None
                if is_called:
                    on_unreadable(call.name, str(error))
        return readings[key]

    for block, nodes in plans.items():
        chains = Chains(block)
        taken: set[Any] = set()
        for binding in (node.binding for node in nodes if isinstance(node, Foreign)):
            if binding.var in taken or not operator_name(binding):
                continue
            chain = [binding]
            called = call = called_function(module, binding.value)
            if not called and _may_matter(binding):
                chain = _until_taken(chains.starting_at(binding), taken)
                call = isolated(chain)
            reading = call and read(call, is_called=bool(called))
            if call and reading and _fits(reading, call) and is_served(reading.expression, machine):
                taken.update(link.var for link in chain)
                yield Generic(chain, call, reading)


def _until_taken(chain: list[Any], taken: Collection[Any]) -> list[Any]:
    """Ends a chain where it meets another, as two that are added up do."""
    ends = (place for place, link in enumerate(chain) if link.var in taken)
    return chain[: next(ends, None)]


def _fits(reading: Reading, call: Isolated) -> bool:
    """Tells whether the function reads just its arguments, and writes all of its other buffers."""
    count = len(call.arguments)
    return set(reading.parameters[:count]) == reading.expression.inputs.keys()


def _may_matter(binding: Any) -> bool:
    name = operator_name(binding)
    if name in _VIEWS or name.startswith("relax.call_"):
        return False
    types = [_tensor_types(each.ty) for each in (binding.var, *binding.value.args)]
    shapes = [getattr(tensor.shape, "values", [None]) for found in types for tensor in found]
    if not types[0] or not all(isinstance(size, tvm.tirx.IntImm) for s in shapes for size in s):
        return False
    elements = sum(math.prod(map(int, shape)) for shape in shapes)
    return elements >= _LEAST_ELEMENTS or is_named_as_product(name)


def is_named_as_product(name: str) -> bool:
    return any(word in name for word in _PRODUCTS)


def _tensor_types(value_type: Any) -> list[Any]:
    if isinstance(value_type, relax.TupleType):
        return [tensor for field in value_type.fields for tensor in _tensor_types(field)]
    return [value_type] if isinstance(value_type, relax.TensorType) else []


def with_replacements(
    module: Any, raised: Collection[Generic], fused: Collection[Generic]
) -> tuple[Any, dict[str, Generic]]:
    """Returns the module with operators for `raised`, and a call of one function for each `fused`.

    It also returns one of the latter for each such function, by the function's name.
    """
    replacer = _Replacer(module, raised, fused)
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            replacer.builder_.update_func(name, replacer.visit_expr(function))
    return replacer.builder_.get(), replacer.functions


@relax.expr_functor.mutator
class _Replacer(relax.PyExprMutator):
    def __init__(
        self, module: Any, raised: Collection[Generic], fused: Collection[Generic]
    ) -> None:
        super().__init__(module)
        self.functions: dict[str, Generic] = {}
        self._raised = {generic.chain[-1].var: generic for generic in raised}
        self._fused = {generic.chain[-1].var: generic for generic in fused}

    def visit_var_binding_(self, binding: Any) -> None:
        generic = self._raised.get(binding.var) or self._fused.get(binding.var)
        value = binding.value
        if binding.var in self._raised:
            assert generic
            value = generic.as_operators()
        elif generic and generic.is_called:
            self.functions[generic.call.name] = generic
        elif generic:
            callee = self.builder_.add_func(generic.call.function, generic.call.name)
            self.functions[callee.name_hint] = generic
            results = _tensor_types(binding.var.ty)
            value = relax.call_tir(callee, generic.call.arguments, results)
        self.builder_.emit_normalized(relax.VarBinding(binding.var, self.builder_.normalize(value)))
