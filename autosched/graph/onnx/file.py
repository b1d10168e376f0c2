"""Reads an ONNX file, fixes its shapes, and folds what is then constant."""

import math
import tempfile
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, inliner, version_converter
from onnx.shape_inference import InferenceError

from autosched.errors import InputError
from autosched.graph.onnx.dimensions import fix_shapes, ranges_of, store_ranges
from autosched.graph.onnx.forms import STANDARD_DOMAINS
from autosched.graph.onnx.half_floats import HALF_FLOATS, widen_half_floats
from autosched.graph.onnx.time_major import put_time_first
from autosched.graph.onnx.walk import all_graphs, all_nodes
from autosched.system.onnx_runtime import write_simplified
from autosched.system.storage import blaming_full_disks
from autosched.workloads.given_shapes import Shapes

__all__ = ["Shapes", "ranges_of"]  # A model's callers find these here too.

MOST_BYTES = 2**31 - 1  # Protocol Buffers' limit.
_OLDEST_OPSET, _NEWEST_OPSET = 7, 28  # ONNX Runtime loads this range.
_OLDEST_IMPORTED_OPSET = 11
_OLDEST_IR_VERSION = 4  # Before it, every weight had to be an input too.
_SUPPORTED_TYPES = {
    TensorProto.FLOAT,
    TensorProto.DOUBLE,
    TensorProto.BOOL,
    *HALF_FLOATS,
    *(getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)),
}


def load_model(path: Path, shapes: Shapes) -> onnx.ModelProto:
    """Returns the model with its weights loaded and a size or a range for every input's axis."""
    model = read_model(path)
    extents = fix_shapes(path, model.graph, shapes)
    model = in_a_known_opset(path, model)
    store_ranges(model, extents)
    return model


def read_model(path: Path) -> onnx.ModelProto:
    """Returns the model with its weights loaded, and with any dynamic dimensions that it has."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror}") from None
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise InputError(f"{path} is truncated, or is not an ONNX model; export or fetch it again")
    _refuse_other_types(path, model.graph)
    if _weight_bytes(model.graph) > MOST_BYTES:
        raise InputError(f"{path}: its weights are over the limit of 2 GiB; split the model")
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"{path}: cannot load its external weights; "
            f"keep their file whole and beside it ({error})"
        ) from None
    # Old exporters list the weights as inputs too, which would keep them from being packed.
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [entry for entry in model.graph.input if entry.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, _OLDEST_IR_VERSION)
    widen_half_floats(path, model.graph)
    put_time_first(model.graph)
    store_ranges(model, {})  # Only the user gives ranges.
    return model


def in_a_known_opset(path: Path, model: onnx.ModelProto) -> onnx.ModelProto:
    if opset_of(model) > _NEWEST_OPSET:
        return _in_an_older_opset(path, model)
    return upgraded(path, model, _OLDEST_OPSET)


def opset_of(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    return max(versions, default=_OLDEST_IMPORTED_OPSET)


def _weight_bytes(graph: onnx.GraphProto) -> int:
    """Returns the weights' size by their shapes, so those in another file need not be loaded."""
    tensors = [tensor for inner in all_graphs(graph) for tensor in inner.initializer]
    tensors += [a.t for node in all_nodes(graph) for a in node.attribute if a.HasField("t")]
    # Half floats are widened when they are loaded.
    types = [TensorProto.FLOAT if t.data_type in HALF_FLOATS else t.data_type for t in tensors]
    return sum(
        math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(code).itemsize
        for tensor, code in zip(tensors, types, strict=True)
        if code in helper.get_all_tensor_dtypes()
    )


def upgraded(
    path: Path, model: onnx.ModelProto, opset: int = _OLDEST_IMPORTED_OPSET
) -> onnx.ModelProto:
    """Returns the model in this opset, if its own is older."""
    if opset_of(model) >= opset:
        return model
    try:
        return version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError, InferenceError) as error:
        raise InputError(
            f"{path} cannot be brought up from opset {opset_of(model)}; export it with opset "
            f"{_OLDEST_IMPORTED_OPSET} or newer ({' '.join(str(error).split())[-200:]})"
        ) from error


def _in_an_older_opset(path: Path, model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model in the newest opset that ONNX Runtime loads.

    Gemm takes any rank from opset 29 on, so it is spelt out as the products that it stands for.
    """
    try:
        typed = onnx.shape_inference.infer_shapes(model)
        # The inliner needs each operand's type, and does not look for it among the weights.
        typed.graph.value_info.extend(
            helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            for tensor in typed.graph.initializer
        )
        spelt = inliner.inline_selected_functions(
            typed, [("", "Gemm")], inline_schema_functions=True
        )
        return version_converter.convert_version(spelt, _NEWEST_OPSET)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise InputError(
            f"{path} uses an unsupported operator of a newer opset; export it with opset "
            f"{_NEWEST_OPSET} or older ({' '.join(str(error).split())[-200:]})"
        ) from error


def simplified(path: Path, model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model without its shape arithmetic, and without the transposes that cancel."""
    with tempfile.TemporaryDirectory() as folder, blaming_full_disks():
        try:
            write_simplified(model.SerializeToString(), Path(folder, "model.onnx"))
        except Exception as error:  # ONNX Runtime's errors share no base class.
            cause = " ".join(str(error).split())[:400]
            raise InputError(f"{path}: the model is invalid or unsupported: {cause}") from error
        return onnx.load(Path(folder, "model.onnx"))


def _refuse_other_types(path: Path, graph: onnx.GraphProto) -> None:
    types = {entry.name: entry.type.tensor_type.elem_type for entry in graph.input}
    # A scalar or a list of another type may fold away. Weights are another matter.
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer if tensor.dims[1:]}
    for name, code in types.items():
        if code not in _SUPPORTED_TYPES:
            kind = TensorProto.DataType.Name(code).lower()
            raise InputError(
                f"{path}: {name!r} has the unsupported dtype {kind}; export the model in float32"
            )
