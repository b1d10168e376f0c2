"""Defines what every operator tells the rest of the tuner."""

import base64
import hashlib
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from autosched.workloads.elements import PRECISIONS, as_elements, random_elements
from autosched.workloads.tensor import FLOAT32, INT8, PLAIN, UINT8, DType, Shape, Tensor


@dataclass(frozen=True)
class OnnxNode:
    """Describes one node of the graph that asks the vendor library for the same result."""

    op_type: str
    inputs: tuple[str | float, ...]  # Names of tensors, or scalar constants.
    output: str
    attributes: Mapping[str, Any] = field(default_factory=dict)


class Workload(ABC):
    """Describes an operator with all its sizes. Two are equal just when their lines are."""

    op: str
    line_prefix: ClassVar[str]
    # A memory-bound kernel is usually brief, so it is searched only where it takes a real share.
    memory_bound: bool = False
    dtype: DType = FLOAT32
    # Such a workload is tuned in the place of a range of rows, so its template must take any.
    any_rows: bool = False

    @property
    @abstractmethod
    def line(self) -> str:
        """Returns the kernel list line, which is also the workload's key in the DB."""

    @property
    @abstractmethod
    def label(self) -> str:
        """Returns the operator and its main sizes, which similar workloads may share."""

    @property
    def details(self) -> list[str]:
        """Returns what tells this workload from the usual one with its label."""
        return []

    @property
    def name(self) -> str:
        """Returns a short name for tables, which no other workload has."""
        return " ".join([self.label, *self.details])

    @property
    def _digest(self) -> str:
        """Returns a short hash that stands for details too long to spell out."""
        digest = hashlib.sha256(self.line.encode()).digest()
        return f"~{base64.b32encode(digest).decode().lower()[:6]}"

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @property
    @abstractmethod
    def inputs(self) -> dict[str, Tensor]:
        """Returns the tensors that change from call to call."""

    @property
    def constants(self) -> dict[str, Tensor]:
        """Returns the tensors that may be packed ahead of time."""
        return {}

    def check_constants(self, constants: Mapping[str, np.ndarray]) -> None:  # noqa: B027
        """Refuses values of a caller's constants that the kernel cannot work with."""

    @property
    @abstractmethod
    def output_shape(self) -> Shape: ...

    @property
    def output(self) -> Tensor:
        return self._tensor(*self.output_shape)

    @property
    def further_outputs(self) -> dict[str, Tensor]:
        """Returns any results beside `output`. A program keeps them in its workspace."""
        return {}

    @property
    def operands(self) -> dict[str, Tensor]:
        return self.inputs | self.constants

    @property
    def is_plain(self) -> bool:
        """Tells whether none of its tensors is in a blocked layout."""
        return all(tensor.layout == PLAIN for tensor in (*self.inputs.values(), self.output))

    @property
    def types(self) -> tuple[DType, ...]:
        """Returns the types that it multiplies, writes and reads."""
        return self.dtype, self.output.dtype, *(tensor.dtype for tensor in self.inputs.values())

    @property
    def precision(self) -> str:
        """Returns the narrowest format that it multiplies, reads or writes, such as `bf16`."""
        return PRECISIONS[min(self.types, key=lambda dtype: dtype.itemsize)]

    @property
    def is_float32(self) -> bool:
        return self.precision == PRECISIONS[FLOAT32]

    def _tensor(self, *shape: int, layout: str = PLAIN) -> Tensor:
        return Tensor(shape, self.dtype, layout)

    @property
    @abstractmethod
    def sizes(self) -> tuple[int, ...]:
        """Returns the sizes that decide which schedules are good, for `distance`."""

    @abstractmethod
    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        """Computes the right result with NumPy alone."""

    def further_references(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Computes the right value of each further output."""
        return {}

    def sample_range(self) -> tuple[float, float]:
        """Returns the bounds of the random inputs that the kernel is checked on."""
        return -1.0, 1.0

    def sample(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns random operands to check a kernel on.

        Weights are scaled to give results near 1, so that a missed bias or clip stands out.
        """
        low, high = self.sample_range()
        tensors = {}
        for name, tensor in self.operands.items():
            if tensor.dtype in (UINT8, INT8):
                tensors[name] = random_elements(rng, tensor.shape, tensor.dtype)
                continue
            numbers = rng.random(tensor.shape, dtype=np.float32) * (high - low) + low
            if name == "weights":
                numbers *= 3 / math.sqrt(self.terms)
            tensors[name] = as_elements(numbers, tensor.dtype)
        return tensors

    @property
    def terms(self) -> float:
        """Returns how many products each result of a convolution or a matrix product sums."""
        return self.flops / (2 * self.output.size)

    def inner_step(self, tensors: Mapping[str, np.ndarray]) -> float:
        """Returns how far a result moves if a value that it rounds midway goes the other way."""
        return 0.0

    def undecided(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        """Returns a mask of the results in which a right kernel may be far from the reference."""
        return np.array(False)

    @property
    def has_library_kernel(self) -> bool:
        """Tells whether a CPU's vendor library can run this kernel alone, on the same terms."""
        return True

    def onnx_nodes(self) -> list[OnnxNode]:
        """Returns the library's graph, for a workload that has a library kernel."""
        return []

    @property
    def base_op(self) -> Self:
        """Returns it with no epilogue and in plain layouts. Those that agree share schedules."""
        return self

    @property
    def constant_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.constants.values())

    @property
    def activation_bytes(self) -> int:
        tensors = *self.inputs.values(), self.output, *self.further_outputs.values()
        return sum(tensor.nbytes for tensor in tensors)

    @property
    def tensor_bytes(self) -> int:
        return self.constant_bytes + self.activation_bytes

    def distance(self, other: "Workload") -> float:
        """Returns how many doublings of sizes lie between two workloads."""
        if type(other) is not type(self):
            return math.inf
        return math.fsum(map(abs, map(operator.sub, self._log_sizes, other._log_sizes)))

    @cached_property
    def _log_sizes(self) -> tuple[float, ...]:
        return tuple(map(math.log2, self.sizes))
