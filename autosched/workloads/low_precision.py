"""Holds what INT8, BF16 and FP16 workloads share. Each wraps a float32 operation."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from autosched.errors import InputError
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.elements import TYPE_WORDS, read_types, types_field
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.fields import Fields
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.tensor import CHANNELS_LAST, FLOAT32, DType, Shape, Tensor
from autosched.workloads.window import Windowed, read_layouts

Operation = Conv2d | Dense | BatchMatmul | Pool2d


@dataclass(frozen=True, kw_only=True)
class LowPrecision(Workload):
    """Its inputs and its output each have the type `stored`, or else float32."""

    operations: ClassVar[tuple[type[Operation], ...]]
    stored: ClassVar[DType]

    operation: Operation
    float_tensors: frozenset[str] = frozenset()  # Names of its inputs, or `output`.

    @classmethod
    def prefix_for(cls, kind: type[Operation]) -> str:
        return kind.line_prefix.removesuffix("float") + TYPE_WORDS[cls.dtype]

    @classmethod
    def from_fields(cls, kind: type[Operation], fields: Fields) -> Self:
        if issubclass(kind, Windowed):
            layouts = read_layouts(fields, CHANNELS_LAST)
            operation: Operation = replace(kind.from_fields(fields), layouts=layouts)
        else:
            operation = kind.from_fields(fields)
        names = [*operation.inputs, "output"]
        types = read_types(fields, (cls.stored,) * len(names), cls.stored, FLOAT32)
        floats = (name for name, dtype in zip(names, types, strict=True) if dtype == FLOAT32)
        return cls(operation=operation, float_tensors=frozenset(floats), **cls._read_own(fields))

    @classmethod
    def _read_own(cls, fields: Fields) -> dict[str, Any]:
        return {}

    def __post_init__(self) -> None:
        if self.float_tensors - {*self.operation.inputs, "output"}:
            raise InputError(f"{self.operation.name} has no residual")

    @cached_property
    def op(self) -> str:  # type: ignore[override]
        return self.operation.op

    @cached_property
    def memory_bound(self) -> bool:  # type: ignore[override]
        return self.operation.memory_bound

    @cached_property
    def any_rows(self) -> bool:  # type: ignore[override]
        return self.operation.any_rows

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue() if isinstance(self.operation, Pool2d) else self.operation.epilogue

    def with_epilogue(self, epilogue: Epilogue) -> Self:
        """Returns it with another epilogue. A residual that is new comes as float32."""
        assert not isinstance(self.operation, Pool2d)
        floats = self.float_tensors
        if not epilogue.residual:
            floats -= {"residual"}
        elif not self.epilogue.residual:
            floats |= {"residual"}
        operation = replace(self.operation, epilogue=epilogue)
        return replace(self, operation=operation, float_tensors=floats)

    def storing(self, name: str) -> Self:
        """Returns it with this tensor in its own type, and no longer in float32."""
        return replace(self, float_tensors=self.float_tensors - {name})

    @property
    def output_channels(self) -> int:
        return self.output_shape[1 if isinstance(self.operation, Windowed) else -1]

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {name: self._typed(name, tensor) for name, tensor in self.operation.inputs.items()}

    @property
    @abstractmethod
    def constants(self) -> dict[str, Tensor]: ...

    @property
    def output_shape(self) -> Shape:
        return self.operation.output_shape

    @property
    def output(self) -> Tensor:
        return self._typed("output", self.operation.output)

    def _typed(self, name: str, tensor: Tensor) -> Tensor:
        return replace(tensor, dtype=FLOAT32 if name in self.float_tensors else self.stored)

    @property
    def flops(self) -> int:
        return self.operation.flops

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.operation.sizes

    def distance(self, other: Workload) -> float:
        if isinstance(other, LowPrecision) and type(other) is type(self):
            return self.operation.distance(other.operation)
        return math.inf

    @cached_property
    def base_op(self) -> Self:
        return type(self)(operation=self.operation.base_op)

    @cached_property
    def line(self) -> str:
        fields = self.operation.line.removeprefix(self.operation.line_prefix)
        if self.float_tensors:
            fields += types_field(tensor.dtype for tensor in (*self.inputs.values(), self.output))
        return self.prefix_for(type(self.operation)) + fields + self._own_fields

    @property
    def _own_fields(self) -> str:
        return ""

    @property
    def label(self) -> str:
        return f"{self.precision} {self.operation.label}"

    @property
    def details(self) -> list[str]:
        floats = [f"float {','.join(sorted(self.float_tensors))}"] if self.float_tensors else []
        return [*self.operation.details, *floats]


def operation_of(workload: Workload) -> Workload:
    """Returns the float32 operation that a workload stands for, which may be itself."""
    return workload.operation if isinstance(workload, LowPrecision) else workload
