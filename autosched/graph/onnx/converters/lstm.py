"""ONNX's LSTM, unrolled into matrix products and elementwise steps."""

from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from autosched.graph.onnx.converters.node import Node, converts, is_constant

_ACTIVATIONS = (b"sigmoid", b"tanh", b"tanh")


@converts("LSTM")
def _unrolled(node: Node) -> Any:
    builder, attrs = node.builder, node.attributes
    x, weights, recurrent, bias, lengths, first_hidden, first_cell, peepholes = node.inputs[:8]
    steps, batch, _ = (int(size) for size in x.ty.shape.values)
    directions, _, size = (int(size) for size in recurrent.ty.shape.values)
    activations = tuple(
        name.lower() for name in attrs.get("activations", _ACTIVATIONS * directions)
    )
    whole = is_constant(lengths) and (lengths.value.numpy() == steps).all()
    unsupported = {
        "sequence_lens": lengths is not None and not whole,
        "peepholes": peepholes is not None,
        "activations": activations != _ACTIVATIONS * directions,
    }
    if used := [name for name, present in unsupported.items() if present]:
        raise ValueError(f"it uses {', '.join(used)}")

    def part(tensor: Any, axis: int, number: int, width: int = 1) -> Any:
        return builder.emit(
            op.strided_slice(tensor, [axis], [number * width], [(number + 1) * width])
        )

    def of(direction: int, tensor: Any) -> Any:
        if tensor is None:
            return relax.const(np.zeros((batch, size), np.float32))
        return builder.emit(op.squeeze(part(tensor, 0, direction), [0]))

    sequences, last_hidden, last_cells = [], [], []
    for direction in range(directions):
        # The input's share of the gates does not depend on the state: one product gives all steps.
        gates_in = op.matmul(
            op.reshape(x, (steps * batch, -1)), op.permute_dims(of(direction, weights))
        )
        for half in range(2 * (bias is not None)):
            gates_in = op.add(gates_in, part(of(direction, bias), 0, half, 4 * size))
        gates_in = builder.emit(gates_in)
        feedback = builder.emit(op.permute_dims(of(direction, recurrent)))
        hidden, cell = of(direction, first_hidden), of(direction, first_cell)
        backwards = direction == 1 or attrs.get("direction") == b"reverse"
        outputs = {}
        for step in range(steps)[:: -1 if backwards else 1]:
            gates = builder.emit(
                op.add(op.matmul(hidden, feedback), part(gates_in, 0, step, batch))
            )
            admit, show, keep, news = (part(gates, 1, gate, size) for gate in range(4))
            kept, added = (
                op.multiply(op.sigmoid(keep), cell),
                op.multiply(op.sigmoid(admit), op.tanh(news)),
            )
            cell = builder.emit(op.add(kept, added))
            outputs[step] = hidden = builder.emit(op.multiply(op.sigmoid(show), op.tanh(cell)))
        joined = op.concat([outputs[step] for step in range(steps)], 0)
        sequences.append(op.reshape(joined, (steps, 1, batch, size)))
        last_hidden.append(op.reshape(hidden, (1, batch, size)))
        last_cells.append(op.reshape(cell, (1, batch, size)))
    results = (op.concat(sequences, 1), op.concat(last_hidden, 0), op.concat(last_cells, 0))
    return relax.Tuple([builder.emit(result) for result in results])
