"""One step of a register tile."""

from autosched.backends.cpu.emitter import Emitter, Expr, Registers


def write_products(code: Emitter, sums: Registers, inputs: list[Expr], filters: list[Expr]) -> None:
    """Holds the shorter side in registers, and streams the longer one past it.

    Sums are numbered by filter vector and then by input.
    """
    pixels = len(inputs)
    if len(filters) <= pixels:
        held = [code.let(vector) for vector in filters]
        for i, value in enumerate(inputs):
            streamed = code.let(value)
            for j, vector in enumerate(held):
                sums[j * pixels + i] = streamed * vector + sums[j * pixels + i]
    else:
        held = [code.let(value) for value in inputs]
        for j, vector in enumerate(filters):
            streamed = code.let(vector)
            for i, value in enumerate(held):
                sums[j * pixels + i] = value * streamed + sums[j * pixels + i]
