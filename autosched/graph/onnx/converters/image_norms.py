"""Converts InstanceNormalization to one Relax operator. TVM would write out its steps."""

from typing import Any

from tvm.relax import op

from autosched.graph.onnx.converters.node import Node, converts, dtype_of, shape_of


@converts("InstanceNormalization")
def _instance_norm(node: Node) -> Any:
    x, gain, shift = node.inputs
    _, channels, *image = shape_of(x)
    is_fixed = all(isinstance(size, int) for size in (channels, *image))
    if dtype_of(x) != "float32" or not (image and is_fixed):
        return node.by_tvm()
    return op.nn.group_norm(
        x,
        gain,
        shift,
        num_groups=channels,
        channel_axis=1,
        axes=list(range(2, x.ty.ndim)),
        epsilon=node.attributes.get("epsilon", 1e-5),
    )
