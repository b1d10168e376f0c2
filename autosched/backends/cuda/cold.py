"""Makes weights as cold in a GPU's L2 as they are inside a model."""

from autosched.backends.cuda.driver import Buffer, Driver
from autosched.workloads.sizes import round_up

_ALIGNMENT_BYTES = 256  # That of an allocation.


class GpuColdWeights:
    """Each launch of a graph reads its own stretch of one buffer, and L2 is flushed before it.

    A kernel's time does not depend on the values. It is checked on the real ones.
    """

    def __init__(self, driver: Driver, size_bytes: int) -> None:
        self._driver, self._size_bytes = driver, size_bytes
        self._weights = Buffer(driver, size_bytes // 4)
        self._other_layers = Buffer(driver, size_bytes // 4)
        driver.fill(self._weights.pointer, self._weights.elements, 0.01)

    def stretches(self, elements: int) -> range:
        """Returns their addresses. Weights that push themselves out of the cache get none."""
        step = round_up(4 * elements, _ALIGNMENT_BYTES)
        count = self._size_bytes // step if 2 * step <= self._size_bytes else 0
        return range(self._weights.pointer, self._weights.pointer + count * step, step)

    def flush(self) -> None:
        self._driver.fill(self._other_layers.pointer, self._other_layers.elements, 0)
