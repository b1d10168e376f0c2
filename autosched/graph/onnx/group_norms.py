"""Spells out each GroupNormalization as an InstanceNormalization between reshapes.

ONNX Runtime's optimizer would put ONNX's own definition in its place. That one takes the variance
as the mean square less the squared mean, which cancels, and it is no longer one kernel.
"""

import onnx
from onnx import helper, parser

from autosched.graph.onnx.file import opset_of
from autosched.graph.onnx.forms import operator_of
from autosched.graph.onnx.walk import all_nodes

_OPERATOR = "GroupNormalization"
_DOMAIN = "autosched.norms"
# The gain and the shift are for each group until opset 21, and then for each channel.
_DEFINITION = """
GroupNormalization <num_groups, epsilon: float = 1e-5, stash_type> (x, gain, shift) => (y) {
    same = Constant <value_ints = [0]> ()
    rest = Constant <value_ints = [-1]> ()
    count = Constant <value_int: int = @num_groups> ()
    groups = Unsqueeze (count, same)
    ones = ConstantOfShape <value = float[1] {1}> (groups)
    zeros = ConstantOfShape (groups)
    grouped_shape = Concat <axis = 0> (same, groups, rest)
    grouped = Reshape (x, grouped_shape)
    normal = InstanceNormalization <epsilon: float = @epsilon> (grouped, ones, zeros)
    factors = Shape (gain)
    rows_shape = Concat <axis = 0> (same, factors, rest)
    rows = Reshape (normal, rows_shape)
    gain_column = Unsqueeze (gain, rest)
    shift_column = Unsqueeze (shift, rest)
    scaled = Mul (rows, gain_column)
    shifted = Add (scaled, shift_column)
    shape = Shape (x)
    y = Reshape (shifted, shape)
}
"""


def with_group_norms_spelt_out(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model with a local function for the operator. One without it is not copied."""
    if not any(operator_of(node) == _OPERATOR for node in all_nodes(model.graph)):
        return model
    rewritten = onnx.ModelProto()
    rewritten.CopyFrom(model)
    header = f'<domain: "{_DOMAIN}", opset_import: ["" : {opset_of(model)}]>'
    rewritten.functions.append(parser.parse_function(header + _DEFINITION))
    rewritten.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    for node in all_nodes(rewritten.graph):
        if operator_of(node) == _OPERATOR:
            node.domain = _DOMAIN
    return rewritten
