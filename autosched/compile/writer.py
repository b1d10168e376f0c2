"""Writes planned blocks back as Relax: a `call_tir` for each stage, over flat buffers."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
from tvm import relax, s_tir

from autosched.graph.nodes import Export, Foreign, KernelCall, Node, Reshape, Value
from autosched.spaces.program import LOWERED, OUTPUT, SKETCHED, Packing, Program, Stage
from autosched.workloads.base import Workload
from autosched.workloads.ranges import is_fixed
from autosched.workloads.stand_ins import dimensions_of, stand_ins
from autosched.workloads.tensor import Shape, Tensor

VIEW = "vm.builtin.reshape"

_OPAQUE_PATTERN = 8  # Keeps TVM's own fusion away from a function.


@relax.expr_functor.mutator
class ModuleWriter(relax.PyExprMutator):
    def __init__(
        self,
        module: Any,
        plans: Mapping[Any, list[Node]],
        program_of: Callable[[Workload], Program],
    ) -> None:
        super().__init__(module)
        self._module = module
        self._plans = plans
        self._program_of = cache(program_of)
        self._functions: dict[tuple[Workload, str], Any] = {}
        self._constants: dict[tuple[Value, Packing], Any] = {}
        self._flat: dict[Value, Any] = {}
        self.owners: dict[str, Workload] = {}  # The workload of each added function, by its name.

    def write(self) -> Any:
        for name, function in self._module.functions_items():
            if isinstance(function, relax.Function):
                self.builder_.update_func(name, self.visit_expr(function))
        return self.builder_.get()

    def visit_dataflow_block_(self, block: Any) -> Any:
        self.builder_._begin_dataflow_block()
        for node in self._plans[block]:
            if isinstance(node, KernelCall):
                self._flat[node.output] = self._kernel(node, self._program_of(node.workload))
            elif isinstance(node, Reshape):
                self._flat[node.output] = self._buffer(node.source)
            elif isinstance(node, Export):
                parts = [self._tensor(value) for value in node.inputs]
                value = relax.Tuple(parts) if isinstance(node.values, list) else parts[0]
                binding = relax.VarBinding(node.variable, self.builder_.normalize(value))
                self.builder_.emit_normalized(binding)
            elif isinstance(node, Foreign):
                self.builder_.emit_normalized(node.binding)
        return self.builder_._end_block()

    def _kernel(self, node: KernelCall, program: Program) -> Any:
        workload = node.workload
        buffers = {
            name: relax.const(np.zeros(tensor.size, tensor.dtype.name))
            for name, tensor in program.counters.items()
        }
        for name, tensor in workload.operands.items():
            value = node.operands[name]
            packing = program.packings[name]
            if value.constant is not None:
                if (value, packing) not in self._constants:
                    packed = packing.pack(value.constant.reshape(tensor.shape))
                    self._constants[value, packing] = relax.const(np.ascontiguousarray(packed))
                buffers[name] = self._constants[value, packing]
            elif name in workload.constants:
                buffers[name] = self._packed_at_run_time(value, tensor.shape, packing)
            else:
                buffers[name] = self._buffer(value)
        written = {OUTPUT: Tensor.flat(node.output.size, node.output.dtype), **program.workspace}
        for stage in program.stages:
            arguments = [buffers[name] for name in stage.reads]
            results = [written[name] for name in stage.writes]
            buffers[stage.writes[0]] = self._call(workload, stage, arguments, results)
        return buffers[OUTPUT]

    def _call(
        self, workload: Workload, stage: Stage, arguments: list[Any], results: list[Tensor]
    ) -> Any:
        """Emits one stage on flat buffers, and returns its first result. A second is scratch."""
        name, function = self._function(workload, stage)
        if SKETCHED not in function.attrs:
            sizes = [dimension.symbol for dimension in dimensions_of(workload)]
            call = relax.call_tir(name, [*sizes, *arguments], list(map(_relax_type, results)))
            result = self.builder_.emit(call)
            return self.builder_.emit(result[0]) if len(results) > 1 else result
        # A sketch takes its tensors in their own shapes.
        shaped = list(map(self._viewed, arguments, workload.operands.values()))
        result = self.builder_.emit(relax.call_tir(name, shaped, _relax_type(workload.output)))
        return self._viewed(result, results[0])

    def _function(self, workload: Workload, stage: Stage) -> tuple[Any, Any]:
        """Adds a stage's function to the module, once. Returns its global variable, and itself."""
        if (workload, stage.name) not in self._functions:
            name = f"{workload.op}_{len(self._functions)}_{stage.name}"
            function = stage.code.lower()
            # The name keeps equal stages of two workloads apart, for the profile.
            if has_root_block(function):
                function = sealed(function).with_attr(SKETCHED, name)
            else:
                function = opaque_stage(function, name)
            added = self.builder_.add_func(function, name)
            self._functions[workload, stage.name] = added, function
            self.owners[added.name_hint] = stand_ins(workload)[-1]
        return self._functions[workload, stage.name]

    def _packed_at_run_time(self, value: Value, shape: Shape, packing: Packing) -> Any:
        """Emits the packing steps for weights that are arguments, and so cannot be packed ahead."""
        tensor = self._viewed(self._buffer(value), Tensor(shape, value.dtype))
        for step, numbers in packing.steps(shape):
            if step == "pad":
                packed = relax.op.nn.pad(tensor, [n for count in numbers for n in (0, count)])
            elif step == "matmul":
                packed = relax.op.matmul(tensor, relax.const(np.array(numbers, value.dtype.name)))
            elif step == "reshape":
                packed = relax.op.reshape(tensor, numbers)
            else:
                packed = relax.op.permute_dims(tensor, numbers)
            tensor = self.builder_.emit(packed)
        return self.builder_.emit(relax.op.reshape(tensor, (-1,)))

    def _buffer(self, value: Value) -> Any:
        if value not in self._flat:
            self._flat[value] = self._viewed(value.variable, Tensor.flat(value.size, value.dtype))
        return self._flat[value]

    def _tensor(self, value: Value) -> Any:
        if value.constant is not None:
            return relax.const(np.array(value.constant, order="C"))
        if value.variable is not None:
            return value.variable
        return self._viewed(self._flat[value], Tensor(value.shape, value.dtype))

    def _viewed(self, buffer: Any, tensor: Tensor) -> Any:
        return self.builder_.emit(viewed(buffer, tensor))


def viewed(buffer: Any, tensor: Tensor) -> Any:
    """Returns a reshape that never copies. Relax's own copies a function's result."""
    kind = _relax_type(tensor)
    return relax.call_pure_packed(VIEW, buffer, kind.shape, ty_args=kind)


def opaque_stage(function: Any, name: str) -> Any:
    """Marks a lowered stage, so that Relax's passes take it and leave it as it is."""
    return _in_root_block(function).with_attr({"op_pattern": _OPAQUE_PATTERN, LOWERED: name})


def sealed(function: Any) -> Any:
    """Marks a scheduled function, so that TVM's passes leave it as it is."""
    marks = {"tirx.is_scheduled": True, "op_pattern": _OPAQUE_PATTERN}
    return function.without_attr("global_symbol").with_attr(marks)


def has_root_block(function: Any) -> bool:
    return getattr(getattr(function.body, "block", None), "name_hint", None) == "root"


def _relax_type(tensor: Tensor) -> Any:
    return relax.TensorType(list(map(_expression, tensor.shape)), tensor.dtype.name)


def _expression(size: Any) -> Any:
    return size if is_fixed(size) else size.given({d: d.symbol for d in size.dimensions})


def _in_root_block(function: Any) -> Any:
    """Wraps a function's body in a root block. Relax's passes refuse a function that has none."""
    root = s_tir.SBlock(iter_vars=[], reads=[], writes=[], name_hint="root", body=function.body)
    return function.with_body(s_tir.SBlockRealize(iter_values=[], predicate=True, block=root))
