"""Holds the inputs of one run of the check."""

from dataclasses import dataclass

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Sample:
    label: str  # Such as "signed random inputs".
    inputs: Arrays
    is_real: bool = False
