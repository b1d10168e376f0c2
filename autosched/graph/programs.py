"""Reads the kernels of a user's own PrimFunc or Relax module, for `autosched.tune`."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx
from tvm.s_tir import meta_schedule

from autosched.backends.registry import is_served
from autosched.devices.machine import Machine
from autosched.errors import InputError
from autosched.graph.isolation import module_of
from autosched.graph.kernels import Kernels, find_kernels
from autosched.sketches.function import prim_func
from autosched.sketches.reader import read_function
from autosched.workloads.base import Workload
from autosched.workloads.expression.workload import Expression
from autosched.workloads.tensor import checked_array

Inputs = Mapping[str, np.ndarray] | Sequence[np.ndarray]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProgramKernels:
    name: str
    counts: Counter[Workload]
    # Each function as MetaSchedule would look it up, in TVM's JSON, with its expression's line.
    functions: list[tuple[str, str]]


def read_program(
    program: Any, machine: Machine, inputs: Inputs | None, *, templates: bool
) -> ProgramKernels:
    """Without `templates`, every function that TVM makes of the program is an expression."""
    if isinstance(program, tirx.PrimFunc):
        program = tvm.IRModule({_symbol(program): program})
    if not isinstance(program, tvm.IRModule):
        raise InputError(
            f"cannot tune a {type(program).__name__}; give a path, a PrimFunc or an IRModule. "
            "For TE tensors, call te.create_prim_func first"
        )
    functions = {name.name_hint: function for name, function in program.functions_items()}
    if any(isinstance(function, relax.Function) for function in functions.values()):
        return _read_module(program, machine, inputs, templates=templates)
    if inputs is not None and len(functions) > 1:
        raise InputError("`inputs` is for one function; tune each of the module's in turn")
    counts = Counter[Workload]()
    stored = []
    for name, function in sorted(functions.items()):
        try:
            counts += _read_function(function, machine, inputs, templates=templates)
        except InputError as error:
            raise InputError(f"cannot tune the function {name!r}: {error}") from None
        stored += _stored([function, function.with_attr("global_symbol", "main")])
    if not counts:
        raise InputError("the module has no function to tune")
    return ProgramKernels(", ".join(sorted(functions)), counts, stored)


def _symbol(function: Any) -> str:
    return str(function.attrs.get("global_symbol", "main"))


def _read_function(
    function: Any, machine: Machine, inputs: Inputs | None, *, templates: bool
) -> Counter[Workload]:
    reading = read_function(function)
    expression = reading.expression
    if not is_served(expression, machine):
        raise InputError(f"16-bit floats cannot be tuned on a {machine.device.noun}")
    if inputs is not None:
        named = zip(function.params, reading.parameters, strict=True)
        own = {buffer.name: name for buffer, name in named if name in expression.inputs}
        arrays = {
            own[name]: checked_array(name, array, expression.tensors[own[name]])
            for name, array in _by_name(inputs, list(own)).items()
        }
        expression = expression.checked_on(arrays)
    if templates:
        kernels = find_kernels(_calling(expression), machine, own_functions=True)
        if not kernels.functions:
            return kernels.counts
    return Counter([expression])


def _by_name(inputs: Inputs, names: Sequence[str]) -> dict[str, np.ndarray]:
    given = list(inputs) if isinstance(inputs, Mapping) else list(names[: len(inputs)])
    if sorted(given) != sorted(names) or len(inputs) != len(names):
        raise InputError(f"`inputs` must hold {', '.join(names)}, in that order or by name")
    return dict(inputs) if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))


def _calling(expression: Expression) -> Any:
    """Returns a Relax module that calls the expression's function once."""
    function = prim_func(expression).without_attr("global_symbol")
    types = [relax.TensorType(buffer.shape, str(buffer.dtype)) for buffer in function.params]
    arguments = [relax.Var("operand", each) for each in types[: len(expression.inputs)]]
    builder = relax.BlockBuilder()
    callee = builder.add_func(function, "function")
    return module_of(arguments, relax.call_tir(callee, arguments, types[len(arguments) :]), builder)


def _read_module(
    module: Any, machine: Machine, inputs: Inputs | None, *, templates: bool
) -> ProgramKernels:
    fused = relax.get_pipeline("zero")(module.clone())
    source = module if templates else fused
    kernels = find_kernels(source, machine, own_functions=True, templates=templates)
    for name, cause in kernels.unreadable.items():
        _log.warning("cannot tune the function %r: %s", name, cause)
    counts = kernels.counts
    if not counts:
        raise InputError("the module has nothing to tune; give its tensors fixed sizes")
    if inputs is not None:
        checked = {expression: expression for expression in _with_real_inputs(kernels, inputs)}
        counts = Counter({checked.get(w, w): count for w, count in counts.items()})  # type: ignore[call-overload]
    functions = [f for each in (module, fused) for f in each.functions.values()]
    looked_up = [
        f.with_attr("global_symbol", "main") for f in functions if isinstance(f, tirx.PrimFunc)
    ]
    return ProgramKernels("a Relax module", counts, _stored(looked_up))


def _with_real_inputs(kernels: Kernels, inputs: Inputs) -> Iterator[Expression]:
    """Runs the module unscheduled, and yields each expression with its first call's inputs."""
    module = kernels.module
    parameters = [parameter.name for parameter in module["main"].params]
    arrays = _by_name(inputs, parameters)
    seen: dict[str, list[np.ndarray]] = {}

    def watch(_: Any, name: str, is_before: bool, _result: Any, *arguments: Any) -> None:
        if is_before and name in kernels.functions and name not in seen:
            seen[name] = [argument.numpy() for argument in arguments]

    machine = relax.VirtualMachine(relax.build(module, "llvm"), tvm.cpu())
    machine.set_instrument(watch)
    try:
        machine["main"](*(tvm.runtime.tensor(np.asarray(arrays[name])) for name in parameters))
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the module fails on `inputs`: {' '.join(str(error).split())}") from None
    for name, arguments in seen.items():
        reading = kernels.functions[name].reading
        named = zip(reading.parameters, arguments, strict=True)
        yield reading.expression.checked_on({k: v for k, v in named if k.startswith("x")})


def _stored(functions: Sequence[Any]) -> list[tuple[str, str]]:
    stored = []
    for function in functions:
        with suppress(InputError):
            module = meta_schedule.tune_context._normalize_mod(function)
            stored.append((read_function(function).expression.line, tvm.ir.save_json(module)))
    return list(dict.fromkeys(stored))
