"""Asks ONNX and ONNX Runtime about one node, to fold it or to check its conversion."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference
from tvm import relax

from autosched.graph.onnx.converters.node import constant, dtype_of, fixed_shape, is_constant
from autosched.graph.onnx.file import MOST_BYTES
from autosched.graph.onnx.forms import schema_of
from autosched.system.onnx_runtime import open_session

# A dtype, and a shape if it is known.
TensorType = tuple[str, tuple[int, ...] | None]

_MOST_SHAPE_ELEMENTS = 64  # Only a small constant can bear on a shape.
_DTYPES = {
    *("bool", "float16", "float32", "float64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}


def output_types(
    node: onnx.NodeProto, inputs: Mapping[str, Any], opset: int
) -> dict[str, TensorType]:
    """Returns the type of each output that ONNX can infer."""
    schema = schema_of(node, opset)
    if not schema or not all(isinstance(_type(x), relax.TensorType) for x in inputs.values()):
        return {}
    types, data = {}, {}
    for name, value in inputs.items():
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype_of(value)))
        shape = fixed_shape(value)
        types[name] = helper.make_tensor_type_proto(code, shape)
        if is_constant(value) and math.prod(shape or ()) <= _MOST_SHAPE_ELEMENTS:
            data[name] = numpy_helper.from_array(value.value.numpy(), name)
    try:
        inferred = shape_inference.infer_node_outputs(
            schema, node, types, data, opset_imports=[helper.make_opsetid("", opset)]
        )
    except (shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}  # ONNX Runtime has accepted the node, and is the more lenient.
    tensors = {name: t.tensor_type for name, t in inferred.items() if t.tensor_type.elem_type}
    return {name: _plain(tensor) for name, tensor in tensors.items()}


def _type(value: Any) -> Any:
    return getattr(value, "ty", None)


def _plain(tensor: onnx.TypeProto.Tensor) -> TensorType:
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    if dtype not in _DTYPES:
        raise ValueError(
            f"it has the dtype {onnx.TensorProto.DataType.Name(tensor.elem_type).lower()}"
        )
    axes = tensor.shape.dim
    known = tensor.HasField("shape") and all(axis.HasField("dim_value") for axis in axes)
    return dtype, tuple(axis.dim_value for axis in axes) if known else None


def expect_type(name: str, value: Any, expected: TensorType, *, with_shape: bool) -> None:
    if not isinstance(_type(value), relax.TensorType):
        return
    dtype, shape = expected
    if dtype_of(value) != dtype:
        raise ValueError(f"TVM gives {name!r} the dtype {dtype_of(value)}, and not {dtype}")
    if with_shape and None not in (shape, fixed_shape(value)) and fixed_shape(value) != shape:
        raise ValueError(f"TVM gives {name!r} the shape {fixed_shape(value)}, and not {shape}")


def folded(
    node: onnx.NodeProto,
    inputs: Mapping[str, Any],
    types: Mapping[str, TensorType],
    opsets: Sequence[onnx.OperatorSetIdProto],
) -> list[Any]:
    """Returns the outputs of a node whose inputs are all constant."""
    for dtype, shape in types.values():
        size = math.prod(shape or ()) * np.dtype(dtype).itemsize
        if size > MOST_BYTES:
            raise ValueError(
                f"it makes a constant of {size / 2**30:,.1f} GiB, over the limit of 2 GiB"
            )
    constants = [numpy_helper.from_array(x.value.numpy(), name) for name, x in inputs.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in types]
    graph = helper.make_graph([node], "folded", [], outputs, constants)
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    results = open_session(model.SerializeToString(), threads=1).run(None, {})
    return [constant(result) for result in results]
