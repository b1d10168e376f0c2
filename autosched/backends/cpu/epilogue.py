"""Stores a kernel's finished values, through the formula of its epilogue."""

from collections.abc import Sequence
from functools import partial

from autosched.backends.cpu.emitter import Emitter, Expr, load, resized
from autosched.backends.cpu.vector_math import apply_function
from autosched.workloads.epilogue import SUM, Epilogue
from autosched.workloads.formula import evaluate


class ResultWriter:
    """Declares any residual, and then the output, as the next parameters.

    The values that it is given already hold any bias.
    """

    def __init__(self, code: Emitter, elements: int, epilogue: Epilogue) -> None:
        self._code = code
        rest = epilogue.after_bias
        self._formula = rest.formula
        self._operands = {name: code.parameter(name, elements) for name in rest.operands}
        self.buffer = code.parameter("output", elements)

    def store(self, offset: Expr, value: Expr, lanes: int) -> None:
        vectors = {name: load(buffer, offset, lanes) for name, buffer in self._operands.items()}
        vectors[SUM] = value
        finished = evaluate(
            self._formula,
            leaf=lambda leaf: vectors.get(leaf, leaf),
            step=partial(apply_function, self._code, lanes),
        )
        self._code.store(self.buffer, offset, finished, lanes)

    def store_planes(
        self, offset: Expr, pixels: Sequence[Expr], lanes: int, plane: int, channels: Expr
    ) -> None:
        """Stores a vector of channels for each of a row of pixels, as NCHW.

        Only the first `channels` lanes are real. `plane` is the distance between two channels.
        """
        code = self._code
        for first in range(0, len(pixels), lanes):
            square = list(pixels[first : first + lanes])
            width = len(square)
            rows = code.transposed(square + square[-1:] * (lanes - width))
            for channel, row in enumerate(rows):
                with code.when(channel < channels):
                    at = offset + (channel * plane + first)
                    self.store(at, resized(row, lanes, width), width)
