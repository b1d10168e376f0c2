"""Serves a transposed product with the template of the usual one, between copies that transpose."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from autosched.backends.cpu.cost import CpuCost
from autosched.backends.cpu.space import CpuSpace
from autosched.backends.cpu.templates.direct.space import DirectConv2d
from autosched.backends.cpu.templates.low_precision.product.space import PanelMatmul
from autosched.backends.cpu.templates.matmul.space import TiledMatmul
from autosched.backends.cpu.templates.streams.space import transposing_code
from autosched.backends.cpu.templates.window.space import SlidingWindow
from autosched.devices.machine import Machine
from autosched.spaces.program import OUTPUT, Packing, PackingStep, Program, Stage
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns
from autosched.workloads.base import Workload
from autosched.workloads.elementwise import Elementwise
from autosched.workloads.tensor import Tensor
from autosched.workloads.transposed import Transposed, untransposed
from autosched.workloads.view import View, row_major


@dataclass(frozen=True)
class AfterTransposing(Packing):
    order: tuple[int, ...]
    packing: Packing

    def steps(self, shape: tuple[int, ...]) -> list[PackingStep]:
        transposed = tuple(shape[axis] for axis in self.order)
        return [("transpose", self.order), *self.packing.steps(transposed)]

    def pack(self, tensor: np.ndarray) -> np.ndarray:
        return self.packing.pack(tensor.transpose(self.order))


class _Transposing(CpuSpace):
    """Has the knobs of `usual_template`. Constant weights are transposed as they are packed."""

    usual_template: ClassVar[type[CpuSpace]]
    workload: Transposed

    def __init__(self, workload: Transposed, machine: Machine) -> None:
        super().__init__(workload, machine)
        self._usual = self.usual_template(workload.operation, machine)

    def __init_subclass__(cls) -> None:
        cls.template = f"{cls.usual_template.template}.transposed"
        cls.version = cls.usual_template.version

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        is_transposed = isinstance(workload, Transposed)
        return is_transposed and cls.usual_template.serves(untransposed(workload), machine)

    def _choices(self) -> Mapping[str, Iterable[int]]:
        return self._usual.choices

    def _valid(self, knobs: Columns) -> np.ndarray:
        return self._usual._valid(knobs)

    def _heuristic(self) -> dict[str, int]:
        return self._usual.default.knobs

    def _cost(self, knobs: Columns) -> CpuCost:
        return self._usual._cost(knobs)

    def program(self, schedule: Schedule) -> Program:
        workload = self.workload
        usual = self._usual.program(replace(schedule, template=self._usual.template))
        moved = {
            name: tensor
            for name, tensor in {**workload.inputs, OUTPUT: workload.operation.output}.items()
            if list(workload.to_usual(name)) != sorted(workload.to_usual(name))
        }
        inner = {name: f"usual_{name}" for name in moved}

        def copying(name: str, order: tuple[int, ...], source: str, target: str) -> Stage:
            code = transposing_code(_copy(moved[name], order), self.lanes, self.machine.threads)
            return Stage(f"transpose_{name}", code, (source,), (target,))

        def renamed(buffers: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(inner.get(name, name) for name in buffers)

        inputs = (name for name in workload.inputs if name in moved)
        stages = [copying(name, workload.to_usual(name), name, inner[name]) for name in inputs]
        stages += (
            replace(s, reads=renamed(s.reads), writes=renamed(s.writes)) for s in usual.stages
        )
        if OUTPUT in moved:
            stages.append(copying(OUTPUT, workload.to_stored(OUTPUT), inner[OUTPUT], OUTPUT))
        packings = {
            name: AfterTransposing(workload.to_usual(name), usual.packings[name])
            for name in workload.constants
        }
        copies = {inner[name]: Tensor.flat(t.size, t.dtype) for name, t in moved.items()}
        return Program(
            stages=tuple(stages),
            packings={**usual.packings, **packings},
            output=usual.output,
            workspace={**usual.workspace, **copies},
        )


def _copy(source: Tensor, order: tuple[int, ...]) -> Elementwise:
    strides = row_major(source.shape)
    view = View(source.size, 0, tuple(strides[axis] for axis in order))
    return Elementwise(tuple(source.shape[axis] for axis in order), (view,))


class TransposedConv2d(_Transposing):
    usual_template = DirectConv2d


class TransposedDepthwise(_Transposing):
    usual_template = SlidingWindow


class TransposedMatmul(_Transposing):
    usual_template = TiledMatmul


class TransposedPanels(_Transposing):
    usual_template = PanelMatmul
