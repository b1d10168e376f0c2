"""The vendor library on a CPU: ONNX Runtime, on the same terms as our kernels."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from autosched.measure.timing import SPIN_S
from autosched.workloads.base import Workload
from autosched.workloads.tensor import Tensor

_PROVIDERS = ["CPUExecutionProvider"]


def library_name() -> str:
    return f"ONNX Runtime {_onnxruntime().__version__}"


def open_session(model: bytes | str, threads: int, *, quiet: bool = False) -> Any:
    """Returns a session with every graph optimization on. A quiet one prints no failures."""
    onnxruntime = _onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4 if quiet else 3
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(int(SPIN_S * 1e6)))
    return onnxruntime.InferenceSession(model, options, _PROVIDERS)


def write_simplified(model: bytes, path: Path) -> None:
    """Saves the model after the optimizations that stay within standard ONNX operators."""
    onnxruntime = _onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = os.fsencode(path)
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_prepacking", "1")
    # This one wraps a product in reshapes, which would hide its epilogue.
    skipped = ["MatMulAddFusion"]
    onnxruntime.InferenceSession(model, options, _PROVIDERS, disabled_optimizers=skipped)


def library_call(
    workload: Workload, tensors: Mapping[str, np.ndarray], output: np.ndarray, threads: int
) -> Callable[[], None]:
    """Writes the workload's result to `output`. Weights are packed once, and nothing is copied."""
    session = open_session(onnx_model(workload, tensors).SerializeToString(), threads)
    binding = session.io_binding()
    for name in workload.inputs:
        binding.bind_cpu_input(name, tensors[name])
    result = _onnxruntime().OrtValue.ortvalue_from_numpy(output)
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
        constants |= {str(value): np.array(value, workload.dtype.name) for value in scalars}
        names = [str(value) for value in node.inputs]
        nodes.append(helper.make_node(node.op_type, names, [node.output], **node.attributes))
    graph = helper.make_graph(
        nodes,
        name=workload.op,
        inputs=[declared(name, tensor) for name, tensor in workload.inputs.items()],
        outputs=[declared(nodes[-1].output[0], workload.output)],
        initializer=[numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


def _onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime
