"""Holds the inputs of one run of the check."""

from dataclasses import dataclass, field

import numpy as np

from autosched.compile.guard.sizes import Sizes

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Sample:
    label: str  # Such as "signed random inputs".
    inputs: Arrays
    is_real: bool = False
    sizes: Sizes = field(default_factory=dict)  # Those of the dimensions that have ranges.
