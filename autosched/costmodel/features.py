"""The formulas for whichever kind of device a space is for."""

from functools import singledispatch

import numpy as np

from autosched.backends.cpu import features as cpu
from autosched.backends.cuda import features as cuda
from autosched.spaces.space import Space


@singledispatch
def featurize(space: Space, points: np.ndarray) -> np.ndarray:
    """A space that has its features at hand, as a replayed one does, registers its own."""
    return (cuda.featurize if space.machine.on_gpu else cpu.featurize)(space, points)
