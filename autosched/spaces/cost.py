"""States what the search needs of a back end's account of a schedule."""

from typing import Protocol

import numpy as np

Quantity = np.ndarray | float  # One value for each point, or one for all.


class Cost(Protocol):
    @property
    def cycles(self) -> Quantity:
        """Returns the analytical estimate of the time, which needs no measurement."""
