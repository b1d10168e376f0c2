"""Runs an ONNX model in PyTorch as its user would on a GPU: channels-last, in one CUDA graph."""

from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from autosched.backends.cuda.vendor import library_precision, torch_type, warmed_up
from autosched.backends.models import Opponent
from autosched.devices.precision import Precision
from autosched.errors import AutoschedError

_IMAGE_RANK = 4


def graphed_model(
    torch: Any,
    model: onnx.ModelProto,
    inputs: Mapping[str, np.ndarray],
    precision: Precision,
    ordinal: int,
) -> Opponent:
    """Records the model, which converts its inputs and its outputs in the graph, as ours does."""
    torch.cuda.set_device(ordinal)
    torch.backends.cudnn.benchmark = True
    module = TorchModel(torch, model.graph, torch_type(torch, precision))
    given = {name: torch.from_numpy(np.array(array)).cuda() for name, array in inputs.items()}
    graph = torch.cuda.CUDAGraph()
    with (
        library_precision(torch.backends.cudnn, precision),
        library_precision(torch.backends.cuda.matmul, precision),
    ):
        stream, _ = warmed_up(torch, lambda: module(given))
        with torch.cuda.graph(graph, stream=stream):
            results = module(given)

    def run(kept: object = (module, given)) -> None:  # The graph does not keep its tensors alive.
        graph.replay()
        torch.cuda.synchronize()

    run()
    name = f"PyTorch {torch.__version__} ({precision.label}, channels-last, in a CUDA graph)"
    return Opponent(name, run, [result.cpu().numpy() for result in results])


class TorchModel:
    """Calls one PyTorch function for each node. Its floats all have one type."""

    def __init__(self, torch: Any, graph: onnx.GraphProto, floats: Any) -> None:
        from autosched.backends.cuda.torch_operators import OPERATORS

        self._torch = torch
        self._floats = floats
        self._outputs = [entry.name for entry in graph.output]
        self._arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self._constant = cache(self._uploaded)
        self._nodes = _with_linear_layers(graph, self._arrays)
        if unknown := {node.op_type for node in self._nodes} - OPERATORS.keys():
            raise AutoschedError(f"autosched cannot run {', '.join(sorted(unknown))} in PyTorch")

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        from autosched.backends.cuda.torch_operators import OPERATORS, TAKE_HOST_INPUTS

        values = {name: self._converted(tensor) for name, tensor in inputs.items()}

        def operand(name: str, on_host: bool) -> Any:
            if not name:
                return None
            if on_host:
                return self._arrays[name]
            return values[name] if name in values else self._constant(name)

        for node in self._nodes:
            takes_host_inputs = node.op_type in TAKE_HOST_INPUTS
            operands = [operand(x, takes_host_inputs and n > 0) for n, x in enumerate(node.input)]
            results = OPERATORS[node.op_type](self._attributes(node), *operands)
            parts = results if isinstance(results, tuple) else (results,)
            values.update(zip(node.output, parts, strict=False))
        results = (operand(name, on_host=False) for name in self._outputs)
        return [result.float() if result.is_floating_point() else result for result in results]

    def _attributes(self, node: onnx.NodeProto) -> dict[str, Any]:
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if "to" in given:
            dtype = helper.tensor_dtype_to_np_dtype(given["to"])
            given["to"] = self._floats if dtype.kind == "f" else getattr(self._torch, dtype.name)
        return {name: x.decode() if isinstance(x, bytes) else x for name, x in given.items()}

    def _uploaded(self, name: str) -> Any:
        tensor = self._torch.from_numpy(np.array(self._arrays[name])).cuda()
        if tensor.is_floating_point():
            # A model's own code takes the lowest number of its type for a mask.
            limits = self._torch.finfo(self._floats)
            tensor = tensor.where(tensor.isinf(), tensor.float().clamp(limits.min, limits.max))
        return self._converted(tensor)

    def _converted(self, tensor: Any) -> Any:
        if not tensor.is_floating_point():
            return tensor
        is_image = tensor.dim() == _IMAGE_RANK
        layout = self._torch.channels_last if is_image else self._torch.preserve_format
        return tensor.to(self._floats, memory_format=layout)


def _with_linear_layers(
    graph: onnx.GraphProto, constants: Mapping[str, np.ndarray]
) -> list[onnx.NodeProto]:
    """Returns the nodes, with each product and its bias as the one call that was exported."""
    uses = Counter(name for node in graph.node for name in node.input)
    uses.update(entry.name for entry in graph.output)
    ranks = {name: array.ndim for name, array in constants.items()}
    nodes: dict[str, onnx.NodeProto] = {}  # The key is a node's first output.
    for node in graph.node:
        nodes[node.output[0]] = node
        for product, bias in (node.input, node.input[::-1]) if node.op_type == "Add" else ():
            maker = nodes.get(product)
            if not (maker and maker.op_type == "MatMul" and uses[product] == 1):
                continue
            if (ranks.get(maker.input[1]), ranks.get(bias)) == (2, 1):
                del nodes[product]
                nodes[node.output[0]] = helper.make_node(
                    "Linear", [*maker.input, bias], node.output
                )
    return list(nodes.values())
