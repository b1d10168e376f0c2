"""Makes weights as cold in a GPU's L2 as they are inside a model."""

from autosched.backends.cuda.driver import Buffer, Driver
from autosched.workloads.sizes import round_up
from autosched.workloads.tensor import FLOAT32, Tensor

_ALIGNMENT_BYTES = 256  # The driver aligns an allocation to this.


class GpuColdWeights:
    """Each launch of a graph reads its own stretch of one buffer, and L2 is flushed before it.

    A kernel's time does not depend on the values. It is checked on the real ones.
    """

    def __init__(self, driver: Driver, size_bytes: int) -> None:
        self._driver = driver
        self._size_bytes = size_bytes
        tensor = Tensor.flat(size_bytes // FLOAT32.itemsize, FLOAT32)
        self._weights = Buffer(driver, tensor)
        self._other_layers = Buffer(driver, tensor)
        driver.fill(self._weights, 0.01)

    def stretches(self, weights: Tensor) -> range:
        """Returns each stretch's address. Weights that push themselves out of L2 get none."""
        step = round_up(weights.nbytes, _ALIGNMENT_BYTES)
        count = self._size_bytes // step if 2 * step <= self._size_bytes else 0
        return range(self._weights.pointer, self._weights.pointer + count * step, step)

    def flush(self) -> None:
        self._driver.fill(self._other_layers, 0)
