"""Works out which of a block's loops TVM turns into vectors, and which it unrolls."""

from collections.abc import Mapping

import numpy as np

from autosched.sketches.nest import Access, Nest
from autosched.sketches.spacings import Spacing

MOST_INNERMOST = 64  # TVM makes no longer vector.


class Unrolling:
    def __init__(self, nest: Nest, most_steps: np.ndarray) -> None:
        self._nest = nest
        self.vector_loop = _vector_loop(nest)
        self.vector_length = nest.extents[:, self.vector_loop]
        self.scatters = bool(nest.strides(nest.store)[self.vector_loop] > 1)
        steps_inside = nest.steps[:, None] / nest.outside
        # TVM fuses the loops of a scattered copy, so that one statement may span several.
        is_fused = self.scatters and not nest.stage.reduced
        lengths = steps_inside if is_fused else self.vector_length[:, None]
        self.width = np.where(lengths <= MOST_INNERMOST, lengths, 1).max(axis=1)
        statements_inside = steps_inside / self.width[:, None]
        # The loops from this depth inwards are written out, as so many statements of that width.
        self._depth = (statements_inside <= np.maximum(most_steps, 1)[:, None]).argmax(axis=1)
        self.statements = np.maximum(nest.at(statements_inside, self._depth), 1)

    @property
    def reduction_steps(self) -> np.ndarray:
        """Returns how many steps of the reduction are written out in a row."""
        nest = self._nest
        return nest.product(nest.reduces & (nest.places >= self._depth[:, None]))

    def live_share(self, spacings: Mapping[Spacing, np.ndarray]) -> np.ndarray:
        """Returns the share of the steps that is left, once TVM has dropped those that add zero.

        It takes, for each spacing of the operands' zeros, whether all of its sources are inlined.
        """
        nest = self._nest
        covered = nest.at(nest.covered, self._depth)
        share = np.ones(len(nest.rows))
        for spacing, is_known in spacings.items():
            for number, (axis, size) in enumerate(nest.stage.axes.items()):
                if axis in spacing.axes:
                    steps = covered[:, number]
                    is_known = is_known & ((steps % spacing.period == 0) | (steps == size))
            if spacing.axes.isdisjoint(nest.block.loops[self.vector_loop].axes):
                share /= np.where(is_known, spacing.period, 1)
        return share

    def reads_a_step(self, access: Access) -> np.ndarray:
        """Returns how often a step reads an operand, if unrolled statements share their reads."""
        nest = self._nest
        elements = access.spans(nest.at(nest.covered, self._depth)).prod(axis=-1)
        return np.asarray(elements * nest.at(nest.outside, self._depth) / nest.steps)


def _vector_loop(nest: Nest) -> int:
    """Returns the innermost loop, unless it reduces. Axes of one element do not count."""
    for place, loop in reversed(list(enumerate(nest.block.loops))):
        if loop.reduces:
            break
        if any(nest.stage.axes[axis] > 1 for axis in loop.axes):
            return place
    return -1
