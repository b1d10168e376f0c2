"""Stores a kernel's finished values, through the residual and the clip of its epilogue."""

import math
from collections.abc import Sequence

from tvm import tirx

from autosched.backends.cpu.emitter import Emitter, Expr, load, resized
from autosched.workloads.epilogue import Epilogue


class ResultWriter:
    """Declares the residual, if there is one, and the output as the next parameters."""

    def __init__(self, code: Emitter, elements: int, epilogue: Epilogue) -> None:
        self._code = code
        self._clip = epilogue.clip or (-math.inf, math.inf)
        self._residual = code.parameter("residual", elements) if epilogue.residual else None
        self.buffer = code.parameter("output", elements)

    def store(self, offset: Expr, value: Expr, lanes: int) -> None:
        if self._residual is not None:
            value = value + load(self._residual, offset, lanes)
        # The bound comes first: TVM then gives the second operand for a NaN, which keeps it.
        for bound, limit in zip(self._clip, (tirx.Max, tirx.Min), strict=True):
            if math.isfinite(bound):
                value = limit(self._code.constant(bound, lanes), value)
        self._code.store(self.buffer, offset, value, lanes)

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
                    self.store(
                        offset + (channel * plane + first), resized(row, lanes, width), width
                    )
