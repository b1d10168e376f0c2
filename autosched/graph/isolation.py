"""Fuses an operator that no template serves with the elementwise work after it, as TVM would."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

_FOLLOWERS = {
    f"relax.{name}"
    for name in (
        *("add", "subtract", "multiply", "divide", "maximum", "minimum", "clip", "negative", "abs"),
        *("sqrt", "rsqrt", "square", "exp", "log", "tanh", "sigmoid", "erf"),
        *("nn.relu", "nn.leakyrelu", "nn.gelu", "nn.gelu_tanh", "nn.silu"),
    )
}
_FUSION = tvm.transform.Sequential(
    [
        relax.transform.LegalizeOps(),
        relax.transform.AnnotateTIROpPattern(),
        relax.transform.FuseOps(),
        relax.transform.FuseTIR(),
    ]
)


@dataclass(frozen=True)
class Isolated:
    """Holds one PrimFunc and the arguments with which it stands for some bindings."""

    name: str
    function: Any
    arguments: list[Any]


def operator_name(binding: Any) -> str:
    is_call = isinstance(binding, relax.VarBinding) and isinstance(binding.value, relax.Call)
    return str(getattr(binding.value.op, "name", "")) if is_call else ""


def called_function(module: Any, call: Any) -> Isolated | None:
    """Returns what a `call_tir` calls, unless it is given sizes as well as tensors."""
    if getattr(call.op, "name", "") != "relax.call_tir" or len(call.args) != 2:
        return None
    callee, arguments = call.args
    if not isinstance(module[callee], tirx.PrimFunc):
        return None
    return Isolated(callee.name_hint, module[callee], list(arguments.fields))


class Chains:
    """Finds the elementwise operators that follow one another in a dataflow block."""

    def __init__(self, block: Any) -> None:
        self._users = defaultdict(list)
        for binding in block.bindings:
            for used in relax.analysis.free_vars(binding.value):
                self._users[used].append(binding)

    def starting_at(self, binding: Any) -> list[Any]:
        chain = [binding]
        while isinstance(last := chain[-1].var, relax.DataflowVar) and len(self._users[last]) == 1:
            (user,) = self._users[last]
            keeps_type = tvm_ffi.structural_equal(user.var.ty, last.ty)
            if operator_name(user) not in _FOLLOWERS or not keeps_type:
                break
            chain.append(user)
        return chain


def isolated(chain: Sequence[Any]) -> Isolated | None:
    """Returns the one function that TVM makes of the bindings, if it makes just one."""
    parameters: dict[Any, Any] = {}
    known: dict[Any, Any] = {}

    def inside(argument: Any) -> Any:
        if isinstance(argument, relax.Tuple):
            return relax.Tuple(list(map(inside, argument.fields)))
        is_scalar = isinstance(argument, tvm.ir.GenericConst) and not argument.ty.ndim
        if argument not in known and isinstance(argument.ty, relax.TensorType) and not is_scalar:
            known[argument] = relax.Var("operand", argument.ty)
            parameters[known[argument]] = argument
        return known.get(argument, argument)

    for binding in chain:
        call = binding.value
        known[binding.var] = relax.Call(call.op, list(map(inside, call.args)), call.attrs)
    module = _FUSION(module_of(list(parameters), known[chain[-1].var]))
    main = module["main"]
    bindings = [binding for block in main.body.blocks for binding in block.bindings]
    calls = [binding.value for binding in bindings if isinstance(binding.value, relax.Call)]
    found = called_function(module, calls[0]) if len(calls) == 1 else None
    if not found or not tvm_ffi.structural_equal(calls[0].ty, chain[-1].var.ty):
        return None
    outer = dict(zip(main.params, parameters.values(), strict=True))
    return Isolated(found.name, found.function, [outer.get(x, x) for x in found.arguments])


def module_of(parameters: Sequence[Any], result: Any, builder: Any = None) -> Any:
    """Returns a module whose `main` computes a nested expression of the parameters."""
    builder = builder or relax.BlockBuilder()
    with builder.function("main", list(parameters)):
        with builder.dataflow():
            output = builder.emit_output(result)
        builder.emit_func_output(output)
    return builder.get()
