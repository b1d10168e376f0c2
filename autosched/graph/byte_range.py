"""Adds to Relax the operator that gives dynamic quantization its scale and its zero point."""

from typing import Any

import tvm
from tvm import relax
from tvm.relax import op

from autosched.workloads.elements import MOST_BYTE

NAME = "autosched.byte_range"
_FULL_NAME = f"relax.{NAME}"


def byte_range(x: Any) -> Any:
    return relax.Call(tvm.ir.Op.get(_FULL_NAME), [x])


def _result_type(call: Any, _: Any) -> Any:
    scale = relax.TensorType((), call.args[0].ty.dtype)
    return relax.TupleType([scale, relax.TensorType((), "uint8")])


def _spelt_out(builder: Any, call: Any) -> Any:
    """Returns it in TVM's own operators, for where no template serves it."""
    (x,) = call.args
    zero, one, top = (relax.const(number, x.ty.dtype) for number in (0, 1, MOST_BYTE))
    low = builder.emit(op.minimum(op.min(x), zero))
    span = builder.emit(op.subtract(op.maximum(op.max(x), zero), low))
    scale = builder.emit(op.where(op.equal(span, zero), one, op.divide(span, top)))
    exact_point = op.clip(op.divide(-low, scale), 0, MOST_BYTE)
    return relax.Tuple([scale, builder.emit(op.astype(op.round(exact_point), "uint8"))])


tvm.ir.register_op_attr(_FULL_NAME, "FPurity", True)
tvm.ir.register_op_attr(_FULL_NAME, "FInferType", _result_type)
tvm.ir.register_op_attr(_FULL_NAME, "FLegalize", _spelt_out)
