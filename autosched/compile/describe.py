"""Works out the record of a built model: its signature, and what it needs in order to run."""

import re
from collections.abc import Collection, Iterator, Sequence
from importlib.metadata import version
from typing import Any

import tvm
from tvm import relax

from autosched.backends.models import ModelBuilder
from autosched.devices.cpu import FEATURES, Cpu
from autosched.graph.symbols import Symbols
from autosched.serving.record import Record
from autosched.serving.signature import Axis, Port, Signature
from autosched.system.versions import installed_tvm
from autosched.workloads.elements import PRECISIONS
from autosched.workloads.ranges import Size, UnknownSizeError
from autosched.workloads.tensor import BFLOAT16, INT8

# These match TVM's listing of the bytecode, where `%` marks a register and `c` a constant.
_PYTHON_FUNCTION = re.compile(r"^@(relax\.run\.\S+) packed_func;", re.MULTILINE)
_UNPLANNED_BLOCK = re.compile(r"vm\.builtin\.alloc_storage +in: %vm, %")


def describe_model(
    main: Any,
    executable: Any,
    builder: ModelBuilder,
    *,
    inputs: Sequence[str],
    outputs: Sequence[str],
    precisions: Collection[str],
) -> Record:
    """Returns the record of a Relax function. `precisions` are those of its kernels."""
    results = list(_results(main, outputs))
    computed = _computed(main)
    bytecode = executable.as_text()
    return Record(
        signature=_signature(main, inputs, results),
        autosched=version("autosched"),
        tvm=installed_tvm(),
        device=builder.machine.device.kind,
        device_name=builder.machine.device.name,
        threads=builder.machine.threads,
        instruction_set=builder.host.arch,
        features=_features(executable, builder.host, precisions),
        functions=sorted(_PYTHON_FUNCTION.findall(bytecode)),
        constant_outputs=[name for name, _, value in results if value not in computed],
        is_planned=not _UNPLANNED_BLOCK.search(bytecode),
    )


def _results(main: Any, names: Sequence[str]) -> Iterator[tuple[str, Any, Any]]:
    """Yields each output's name, type and expression. A sequence gives one for each tensor."""
    result = main.body.body
    pairs = [(result.ty, result)] if len(names) == 1 else _fields(result.ty, result)
    for name, (kind, value) in zip(names, pairs, strict=True):
        if isinstance(kind, relax.TupleType):
            yield from ((f"{name}[{n}]", *pair) for n, pair in enumerate(_fields(kind, value)))
        else:
            yield name, kind, value


def _fields(kind: Any, value: Any) -> list[tuple[Any, Any]]:
    values = value.fields if isinstance(value, relax.Tuple) else [value] * len(kind.fields)
    return list(zip(kind.fields, values, strict=True))


def _computed(main: Any) -> set[Any]:
    """Returns the variables that surely hold no constant of the model, nor a view of one."""
    computed = set(main.params)
    for block in main.body.blocks:
        for binding in block.bindings:
            value = binding.value
            if isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op):
                sources = [var for part in value.args for var in relax.analysis.free_vars(part)]
                # A reshape is a view, whichever input its shape comes from.
                sources = [var for var in sources if isinstance(var.ty, relax.TensorType)]
            elif isinstance(value, relax.TupleGetItem):
                sources = [value.tuple_value]
            else:
                sources = [value]
            if not computed.isdisjoint(sources):
                computed.add(binding.var)
    return computed


def _signature(
    main: Any, inputs: Sequence[str], results: Sequence[tuple[str, Any, Any]]
) -> Signature:
    symbols = Symbols.of_function(main)
    dimensions = {d.name: (d.low, d.high) for d in symbols.dimensions}
    sizes = (size for parameter in main.params for size in symbols.shape(parameter))
    formulas = {
        _text(size): [(factor, [d.name for d in term]) for term, factor in size.terms]
        for size in sizes
        if isinstance(size, Size) and _text(size) not in dimensions
    }
    pairs = zip(inputs, main.params, strict=True)
    return Signature(
        inputs=tuple(_port(name, parameter.ty, symbols) for name, parameter in pairs),
        outputs=tuple(_port(name, kind, symbols) for name, kind, _ in results),
        dimensions=dimensions,
        formulas=formulas,
    )


def _port(name: str, kind: Any, symbols: Symbols) -> Port:
    if isinstance(kind, relax.ShapeType):
        return Port(name, "int64", (kind.ndim if kind.ndim >= 0 else None,))
    if not isinstance(kind, relax.TensorType):  # It is one number.
        return Port(name, str(kind.dtype), ())
    if isinstance(kind.shape, relax.ShapeExpr):
        return Port(name, str(kind.dtype), tuple(_axis(a, symbols) for a in kind.shape.values))
    return Port(name, str(kind.dtype), (None,) * kind.ndim if kind.ndim >= 0 else None)


def _axis(expression: Any, symbols: Symbols) -> Axis:
    try:
        size = symbols.size(expression)
    except UnknownSizeError:
        return None
    return _text(size) if isinstance(size, Size) else size


def _text(size: Size) -> str:
    return str(size).replace("+-", "-")


def _features(executable: Any, host: Cpu, precisions: Collection[str]) -> list[str]:
    """Returns the optional instructions that were allowed, of the precisions that the model has."""
    if not host.features:
        return []
    kernels = (module for module in executable.mod.imports if module.kind == "llvm")
    targets = "".join(module["_get_target_string"]() for module in kernels)
    return sorted(
        feature
        for feature in host.features
        if f"+{FEATURES[feature]}" in targets
        and PRECISIONS[BFLOAT16 if "bf16" in feature else INT8] in precisions
    )
