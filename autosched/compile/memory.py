"""Refuses a model whose tensors cannot fit in memory, before anything tries to hold them."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from tvm import relax

from autosched.devices.host import usable_memory_bytes
from autosched.errors import InputError
from autosched.graph.symbols import Symbols
from autosched.workloads.ranges import UnknownSizeError, largest

# The guard holds several samples, ONNX Runtime's tensors and outputs for them, and the errors.
_COPIES_IN_GUARD = 8
_LARGEST_MACHINE_BYTES = 2**40  # A device's description does not give its memory.


def refuse_oversized(path: Path, module: Any, *, here: bool, check: bool = False) -> None:
    function = module["main"]
    symbols = Symbols.of_function(function)
    smaller = "narrow its ranges" if symbols else "make it smaller"
    peak = peak_bytes(function)
    room = usable_memory_bytes()
    if not here:
        room = max(room, _LARGEST_MACHINE_BYTES)
    if peak > room:
        raise InputError(
            f"{path} cannot fit in memory: its tensors take {_gib(peak)} at once, and there is "
            f"room for {_gib(room)}; {smaller}, or use a larger machine"
        )
    input_bytes = sum(_bytes(variable.ty, symbols) for variable in function.params)
    needed = 2 * peak + _COPIES_IN_GUARD * (input_bytes + _bytes(function.ret_ty, symbols))
    if check and needed > room:
        raise InputError(
            f"the check of {path} cannot fit in memory: it takes about {_gib(needed)}, and there "
            f"is room for {_gib(room)}; pass --no-check, or use a larger machine"
        )


def peak_bytes(function: Any) -> int:
    """Returns the most bytes that a function's tensors take at once, if nothing is fused.

    A dimension with a range counts at its largest, which is what memory is planned for.
    """
    symbols = Symbols.of_function(function)
    return sum(_bytes(variable.ty, symbols) for variable in function.params) + _peak_inside(
        function.body, symbols
    )


def _peak_inside(body: Any, symbols: Symbols) -> int:
    bindings = [binding for block in body.blocks for binding in block.bindings]
    last_use = {
        variable: step
        for step, binding in enumerate(bindings)
        for variable in relax.analysis.free_vars(binding.value)
    }
    freed = Counter[int]()
    live = peak = 0
    for step, binding in enumerate(bindings):
        value = binding.value
        if isinstance(value, relax.If):
            inside = max(
                _peak_inside(value.true_branch, symbols), _peak_inside(value.false_branch, symbols)
            )
            peak = max(peak, live + inside)
        size = _bytes(binding.var.ty, symbols) if isinstance(value, relax.Call | relax.If) else 0
        live += size
        peak = max(peak, live)
        freed[last_use.get(binding.var, len(bindings))] += size
        live -= freed[step]
    return peak


def _bytes(kind: Any, symbols: Symbols) -> int:
    """Returns the size of a tensor or a tuple of them, or 0 if only a run can tell."""
    if isinstance(kind, relax.TupleType):
        return sum(_bytes(field, symbols) for field in kind.fields)
    if not (isinstance(kind, relax.TensorType) and isinstance(kind.shape, relax.ShapeExpr)):
        return 0
    try:
        count = math.prod(map(symbols.size, kind.shape.values))
    except UnknownSizeError:
        return 0
    return largest(count) * np.dtype(str(kind.dtype)).itemsize


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
