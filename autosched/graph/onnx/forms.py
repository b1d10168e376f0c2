"""Lists the forms of ONNX operators that tests have shown to compile rightly. Others are refused.

TVM's importer passes over an attribute that it does not know, so nothing may reach it unlisted.
"""

from typing import Any

import onnx
from onnx import defs, helper

STANDARD_DOMAINS = ("", "ai.onnx")

_WINDOW = "auto_pad dilations kernel_shape pads strides"
_RECURRENT = "activation_alpha activation_beta activations clip direction hidden_size"
_PLAIN = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil
    Clip Cos Cosh Div DynamicQuantizeLinear Equal Erf Exp Expand Floor GlobalAveragePool
    GlobalMaxPool Greater GreaterOrEqual HardSwish Identity IsNaN Less LessOrEqual Log MatMul
    MatMulInteger Max Mean Min Mish Mul Neg NonZero Not OptionalGetElement OptionalHasElement Or
    PRelu Pow Range Reciprocal Relu Round SequenceAt SequenceConstruct SequenceErase SequenceInsert
    SequenceLength Sigmoid Sign Sin Sinh Size Slice Softplus Softsign Sqrt Sub Sum Tan Tanh Tile
    Where Xor com.microsoft.BiasGelu com.microsoft.FastGelu com.microsoft.Gelu
    com.microsoft.MatMulInteger16
"""
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

# The attributes that may differ from their defaults. `name=a,b` allows only those values.
FORMS: dict[str, str] = {
    **dict.fromkeys(_PLAIN.split(), ""),
    **{f"Reduce{name}": "axes keepdims noop_with_empty_axes" for name in _REDUCTIONS.split()},
    **dict.fromkeys(["ArgMax", "ArgMin"], "axis keepdims select_last_index"),
    **dict.fromkeys(["Celu", "Elu", "LeakyRelu", "ThresholdedRelu"], "alpha"),
    **dict.fromkeys(["Hardmax", "LogSoftmax", "Softmax"], "axis"),
    **dict.fromkeys(["Compress", "Concat", "Flatten", "Gather", "GatherElements"], "axis"),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], "axis epsilon"),
    **dict.fromkeys(["MeanVarianceNormalization", "Squeeze", "Unsqueeze"], "axes"),
    **{f"{name}Window": "output_datatype periodic" for name in ("Blackman", "Hamming", "Hann")},
    "AffineGrid": "align_corners",
    "Attention": """is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode
        right_window_size scale softcap softmax_precision""",
    "AveragePool": f"{_WINDOW} ceil_mode count_include_pad",
    "BatchNormalization": "epsilon momentum",
    "BitCast": "to",
    "BitShift": "direction",
    "Cast": "to saturate",
    "CastLike": "saturate",
    "Col2Im": "dilations pads strides",
    "ConcatFromSequence": "axis new_axis",
    "Constant": "value value_float value_floats value_int value_ints",
    "ConstantOfShape": "value",
    "Conv": f"{_WINDOW} group",
    "ConvInteger": f"{_WINDOW} group",
    "ConvTranspose": f"{_WINDOW} group output_padding output_shape",
    "CumProd": "exclusive reverse",
    "CumSum": "exclusive reverse",
    "DFT": "axis inverse onesided",
    "DeformConv": "dilations group kernel_shape offset_group pads strides",
    "DepthToSpace": "blocksize mode",
    "DequantizeLinear": "axis output_dtype",
    "Dropout": "ratio seed",
    "Einsum": "equation",
    "EyeLike": "dtype k",
    "GRU": f"{_RECURRENT} linear_before_reset",
    "GatherND": "batch_dims",
    "Gelu": "approximate",
    "Gemm": "alpha beta transA transB",
    "GlobalLpPool": "p",
    "GridSample": "align_corners mode padding_mode",
    "GroupNormalization": "epsilon num_groups",
    "HardSigmoid": "alpha beta",
    "If": "else_branch then_branch",
    "InstanceNormalization": "epsilon",
    "IsInf": "detect_negative detect_positive",
    "LRN": "alpha beta bias size",
    "LSTM": f"{_RECURRENT} input_forget",
    "Loop": "body",
    "LpNormalization": "axis p",
    "LpPool": f"{_WINDOW} ceil_mode p",
    "MaxPool": f"{_WINDOW} ceil_mode storage_order",
    "MaxRoiPool": "pooled_shape spatial_scale",
    "MaxUnpool": "kernel_shape pads strides",
    "Mod": "fmod",
    "NonMaxSuppression": "center_point_box",
    "OneHot": "axis",
    "Optional": "type",
    "Pad": "mode",
    "QuantizeLinear": "axis output_dtype saturate",
    "RNN": _RECURRENT,
    "Reshape": "allowzero",
    "Resize": """antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside
        extrapolation_value keep_aspect_ratio_policy mode nearest_mode""",
    "ReverseSequence": "batch_axis time_axis",
    "RoiAlign": """coordinate_transformation_mode output_height output_width sampling_ratio
        spatial_scale""",
    "RotaryEmbedding": "interleaved num_heads rotary_embedding_dim",
    "STFT": "onesided",
    "Scan": """body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes
        scan_output_directions""",
    "ScatterElements": "axis reduction",
    "ScatterND": "reduction",
    "Selu": "alpha gamma",
    "SequenceEmpty": "dtype",
    "Shape": "end start",
    "Shrink": "bias lambd",
    "SpaceToDepth": "blocksize mode",
    "Split": "axis num_outputs split",
    "SplitToSequence": "axis keepdims",
    "TensorScatter": "axis mode",
    "TopK": "axis largest",
    "Transpose": "perm",
    "Trilu": "upper",
    "Unique": "axis sorted",
    "com.microsoft.Attention": "mask_filter_value num_heads qkv_hidden_sizes unidirectional=0",
    "com.microsoft.DequantizeLinear": "axis",
    "com.microsoft.EmbedLayerNormalization": "epsilon mask_index_type",
    "com.microsoft.QuantizeLinear": "axis",
    "com.microsoft.SkipLayerNormalization": "epsilon",
}
SERIAL_OPERATORS = ("NonMaxSuppression",)
# These have optional outputs that are not computed, from this many on.
_MOST_OUTPUTS = {
    "com.microsoft.Attention": 1,
    "com.microsoft.EmbedLayerNormalization": 2,
    "com.microsoft.SkipLayerNormalization": 1,
}


def operator_of(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def schema_of(node: onnx.NodeProto, opset: int) -> defs.OpSchema | None:
    """Returns a node's schema, or None for an operator that is not ONNX's own."""
    is_standard = node.domain in STANDARD_DOMAINS and defs.has(node.op_type, opset)
    return defs.get_schema(node.op_type, opset) if is_standard else None


def unsupported_parts(node: onnx.NodeProto, opset: int) -> list[str]:
    """Names each attribute and output of a listed operator that its form does not allow."""
    operator = operator_of(node)
    schema = schema_of(node, opset)
    # This maps each attribute to its allowed values, or to "" if it may have any.
    allowed = dict(word.partition("=")[::2] for word in FORMS[operator].split())
    parts = []
    for attribute in node.attribute:
        name = attribute.name
        if allowed.get(name) == "":
            continue
        values = allowed[name].split(",") if name in allowed else []
        if schema and name in schema.attributes and schema.attributes[name].default_value.type:
            values.append(_text(schema.attributes[name].default_value))
        if _text(attribute) not in values:
            parts.append(f"{name}={_text(attribute)}")
    for number, output in enumerate(node.output):
        if output and number >= _MOST_OUTPUTS.get(operator, len(node.output)):
            parts.append(f"the output {schema.outputs[number].name if schema else repr(output)}")
    return parts


def _text(attribute: onnx.AttributeProto) -> str:
    value: Any = helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
