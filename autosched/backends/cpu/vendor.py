"""Calls the CPU's vendor library, ONNX Runtime, on the same terms as our kernels."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from autosched.devices.host import detect_cpu
from autosched.system.onnx_runtime import onnxruntime_module, open_session
from autosched.workloads.base import Workload
from autosched.workloads.tensor import Tensor

_VNNI = frozenset({"avx_vnni", "avx512_vnni"})


def library_call(
    workload: Workload, tensors: Mapping[str, np.ndarray], output: np.ndarray, threads: int
) -> Callable[[], None]:
    """Returns a call that writes the workload's result to `output`.

    Weights are packed once, and nothing is copied. Bytes are multiplied exactly, as ours are.
    """
    model = onnx_model(workload, tensors).SerializeToString()
    # Its exact mode is over twice as slow, and with VNNI nothing saturates.
    session = open_session(model, threads, exact_int8=_VNNI.isdisjoint(detect_cpu().features))
    binding = session.io_binding()
    for name in workload.inputs:
        binding.bind_cpu_input(name, tensors[name])
    result = onnxruntime_module().OrtValue.ortvalue_from_numpy(output)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, result)
    return lambda: session.run_with_iobinding(binding)


def onnx_model(workload: Workload, tensors: Mapping[str, np.ndarray]) -> Any:
    from onnx import helper, numpy_helper

    def declared(name: str, tensor: Tensor) -> Any:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype.name))
        return helper.make_tensor_value_info(name, element_type, tensor.shape)

    constants = {name: tensors[name] for name in workload.constants}
    nodes = []
    for node in workload.onnx_nodes():
        scalars = (value for value in node.inputs if not isinstance(value, str))
        constants |= {str(value): np.array(value, np.float32) for value in scalars}
        names = [str(value) for value in node.inputs]
        nodes.append(helper.make_node(node.op_type, names, [node.output], **node.attributes))
    graph = helper.make_graph(
        nodes,
        name=workload.op,
        inputs=[declared(name, tensor) for name, tensor in workload.inputs.items()],
        outputs=[declared(nodes[-1].output[0], workload.output)],
        initializer=[numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)
