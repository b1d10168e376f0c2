"""Unrolls ONNX's LSTM into matrix products and elementwise steps."""

from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from autosched.graph.onnx.converters.node import Node, converts, is_constant

_ACTIVATIONS = (b"sigmoid", b"tanh", b"tanh")
_GATES = 4


@converts("LSTM")
def _unrolled(node: Node) -> Any:
    x, weights, recurrent, bias, _, first_hidden, first_cell = node.inputs[:7]
    steps, batch, _ = (int(size) for size in x.ty.shape.values)
    directions, _, size = (int(size) for size in recurrent.ty.shape.values)
    _refuse_unsupported(node, steps, directions)

    def of(direction: int, tensor: Any) -> Any:
        """Returns one direction's part of an input, or a state of zeros if it is absent."""
        if tensor is None:
            return relax.const(np.zeros((batch, size), np.float32))
        return node.emit(op.squeeze(_part(node, tensor, axis=0, number=direction), [0]))

    sequences, last_hidden, last_cells = [], [], []
    for direction in range(directions):
        # The input's share of the gates does not depend on the state: one product gives all steps.
        rows = op.reshape(x, (steps * batch, -1))
        gates_in = op.matmul(rows, op.permute_dims(of(direction, weights)))
        if bias is not None:
            for half in range(2):  # The input and the state each have a bias.
                biases = _part(node, of(direction, bias), axis=0, number=half, width=_GATES * size)
                gates_in = op.add(gates_in, biases)
        gates_in = node.emit(gates_in)
        feedback = node.emit(op.permute_dims(of(direction, recurrent)))
        hidden = of(direction, first_hidden)
        cell = of(direction, first_cell)
        backwards = direction == 1 or node.attributes.get("direction") == b"reverse"
        outputs = {}
        for step in reversed(range(steps)) if backwards else range(steps):
            from_input = _part(node, gates_in, axis=0, number=step, width=batch)
            gates = node.emit(op.add(op.matmul(hidden, feedback), from_input))
            hidden, cell = _next_state(node, gates, cell, size)
            outputs[step] = hidden
        joined = op.concat([outputs[step] for step in range(steps)], 0)
        sequences.append(op.reshape(joined, (steps, 1, batch, size)))
        last_hidden.append(op.reshape(hidden, (1, batch, size)))
        last_cells.append(op.reshape(cell, (1, batch, size)))
    results = (op.concat(sequences, 1), op.concat(last_hidden, 0), op.concat(last_cells, 0))
    return relax.Tuple([node.emit(result) for result in results])


def _refuse_unsupported(node: Node, steps: int, directions: int) -> None:
    lengths = node.inputs[4]
    peepholes = node.inputs[7]
    usual = _ACTIVATIONS * directions
    activations = tuple(name.lower() for name in node.attributes.get("activations", usual))
    whole = is_constant(lengths) and (lengths.value.numpy() == steps).all()
    unsupported = {
        "sequence_lens": lengths is not None and not whole,
        "peepholes": peepholes is not None,
        "activations": activations != usual,
    }
    if used := [name for name, present in unsupported.items() if present]:
        raise ValueError(f"it uses {', '.join(used)}")


def _next_state(node: Node, gates: Any, cell: Any, size: int) -> tuple[Any, Any]:
    """Returns the hidden state and the cell after one step."""
    input_gate, output_gate, forget_gate, cell_gate = (
        _part(node, gates, axis=1, number=gate, width=size) for gate in range(_GATES)
    )
    kept = op.multiply(op.sigmoid(forget_gate), cell)
    added = op.multiply(op.sigmoid(input_gate), op.tanh(cell_gate))
    cell = node.emit(op.add(kept, added))
    hidden = node.emit(op.multiply(op.sigmoid(output_gate), op.tanh(cell)))
    return hidden, cell


def _part(node: Node, tensor: Any, axis: int, number: int, width: int = 1) -> Any:
    return node.emit(op.strided_slice(tensor, [axis], [number * width], [(number + 1) * width]))
