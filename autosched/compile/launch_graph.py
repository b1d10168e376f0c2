"""Arranges a module so that TVM records its launches as one graph, which each call replays.

A graph holds addresses. So TVM records only launches on memory that it has planned, and any
other launch ends the graph. A call's inputs and results lie in new memory each time. The first
kernel may therefore read an input, and the last write a result, just outside the graph. Any
other goes through a copy.
"""

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import relax, s_tir, tirx

from autosched.compile.writer import VIEW, opaque_stage, viewed
from autosched.graph.isolation import operator_name
from autosched.spaces.program import StageCode
from autosched.workloads.tensor import BUFFER_DTYPES, Tensor

Copier = Callable[[Tensor], StageCode]


def graph_obstacle(module: Any) -> str | None:
    """Says why a replay of the module's launches might differ from a run, if it might."""
    functions = list(module.functions.values())
    has_others = sum(isinstance(function, relax.Function) for function in functions) > 1
    bindings = [binding for block in module["main"].body.blocks for binding in block.bindings]
    if has_others or any(isinstance(binding.value, relax.If) for binding in bindings):
        return "it has a branch or a loop"
    if any(_takes_workspace(f) for f in functions if isinstance(f, tirx.PrimFunc)):
        return "one of TVM's own kernels takes scratch memory in each call"
    for binding in bindings:
        is_kernel = _is_kernel(binding)
        has_open_size = is_kernel and None in map(_tensor_of, _fields(binding.var.ty))
        if has_open_size or isinstance(binding, relax.MatchCast):
            return "a tensor's size depends on the inputs"
        if _callee(binding) and not (is_kernel or _is_bookkeeping(binding)):
            return f"TVM works out {_callee(binding)} outside a kernel"
    return None


def is_graphed(executable: Any) -> bool:
    """Tells whether a built model has a graph. One of a few kernels leaves nothing to record."""
    return "cuda_graph.run_or_capture" in executable.as_text()


def in_one_graph(module: Any, copier: Copier) -> Any:
    """Returns a module that has no `graph_obstacle`, with its views planned and its ends copied."""
    arranger = _Arranger(module, copier)
    arranger.builder_.update_func(
        module.get_global_var("main"), arranger.visit_expr(module["main"])
    )
    return arranger.builder_.get()


@relax.expr_functor.mutator
class _Arranger(relax.PyExprMutator):
    def __init__(self, module: Any, copier: Copier) -> None:
        super().__init__(module)
        self._copier = copier
        self._returned = set(relax.analysis.free_vars(module["main"].body.body))

    def visit_dataflow_block_(self, block: Any) -> Any:
        kernels = list(filter(_is_kernel, block.bindings))
        if len(kernels) < 2:
            return block
        self._roots = _roots(block)
        self._values: dict[Any, Any] = {}
        self._planned = {kernel.var for kernel in kernels[:-1]}
        self.builder_._begin_dataflow_block()
        own = {binding.var for binding in block.bindings}
        read_later = (x for kernel in kernels[1:] for x in relax.analysis.free_vars(kernel.value))
        for root in dict.fromkeys(map(self._root, read_later)):
            if root not in own and _tensor_of(root.ty):
                self._values[root] = self._copied(root, is_input=True)
                self._planned.add(root)
        for binding in block.bindings:
            self._values[binding.var] = self.builder_.emit(self._rewritten(binding))
        for binding in block.bindings:
            if not isinstance(binding.var, relax.DataflowVar):
                result = self._values[binding.var]
                if binding.var in self._returned:
                    result = self.builder_.normalize(self._result(binding.var, block))
                self.builder_.emit_normalized(relax.VarBinding(binding.var, result))
        return self.builder_._end_block()

    def _root(self, variable: Any) -> Any:
        return self._roots.get(variable, variable)

    def _rewritten(self, binding: Any) -> Any:
        """Returns the binding's value. A graph goes on past Relax's reshape, and ends at ours."""
        value = tvm_ffi.structural_map(binding.value, (relax.Var, lambda x: self._values.get(x, x)))
        if _callee(binding) == VIEW and self._root(binding.var) in self._planned:
            return relax.op.reshape(*value.args[1:])
        return value

    def _result(self, variable: Any, block: Any) -> Any:
        """Returns what the caller gets for a variable, which must not lie in planned memory."""
        value = next((b.value for b in block.bindings if b.var == variable), None)
        if isinstance(value, relax.Tuple):
            return relax.Tuple([self._result(field, block) for field in value.fields])
        new = self._values.get(variable, variable)
        is_copied = self._root(variable) in self._planned and _tensor_of(variable.ty)
        return self._copied(new, is_input=False) if is_copied else new

    def _copied(self, value: Any, *, is_input: bool) -> Any:
        """Emits a copy from the caller's memory into planned memory, or the other way."""
        tensor = _tensor_of(value.ty)
        assert tensor
        flat = Tensor.flat(tensor.size, tensor.dtype)
        name = f"copy_{flat.size}_{flat.dtype.name}"
        function = self.builder_.add_func(opaque_stage(self._copier(flat).lower(), name), name)
        emit = self.builder_.emit
        source = emit(viewed(value, flat) if is_input else relax.op.reshape(value, flat.shape))
        copy = emit(relax.call_tir(function, [source], source.ty))
        return emit(relax.op.reshape(copy, tensor.shape) if is_input else viewed(copy, tensor))


def _roots(block: Any) -> dict[Any, Any]:
    """Returns the variable whose memory each view, alias or field of the block lies in."""
    roots: dict[Any, Any] = {}
    for binding in block.bindings:
        value = binding.value
        is_alias = isinstance(value, relax.Var | relax.TupleGetItem)
        if is_alias or _callee(binding) in (VIEW, "relax.reshape"):
            for source in relax.analysis.free_vars(value)[:1]:
                roots[binding.var] = roots.get(source, source)
    return roots


def _callee(binding: Any) -> str:
    """Returns the name of the operator, or of the packed function, that a binding calls."""
    name = operator_name(binding)
    is_wrapped = name == "relax.call_pure_packed"
    function = binding.value.args[0] if is_wrapped else getattr(binding.value, "op", None)
    return str(getattr(function, "global_symbol", name))


def _is_kernel(binding: Any) -> bool:
    return operator_name(binding) == "relax.call_tir"


def _is_bookkeeping(binding: Any) -> bool:
    name = _callee(binding)
    return name in ("relax.reshape", "relax.null_value") or name.startswith("vm.builtin.")


def _fields(relax_type: Any) -> list[Any]:
    return list(relax_type.fields) if isinstance(relax_type, relax.TupleType) else [relax_type]


def _tensor_of(relax_type: Any) -> Tensor | None:
    """Returns the tensor, unless a size is unknown or zero."""
    if not isinstance(getattr(relax_type, "shape", None), relax.ShapeExpr):
        return None
    sizes = relax_type.shape.values
    if not all(isinstance(size, tirx.IntImm) and size.value for size in sizes):
        return None
    dtype = BUFFER_DTYPES.get(str(relax_type.dtype))
    return Tensor(tuple(size.value for size in sizes), dtype) if dtype else None


def _takes_workspace(function: Any) -> bool:
    """Tells whether it allocates global memory, which TVM's pool may later free or move."""
    buffers: list[Any] = []
    body = function.body
    tvm_ffi.structural_walk(body, (s_tir.SBlock, lambda block: buffers.extend(block.alloc_buffers)))
    tvm_ffi.structural_walk(body, (tirx.AllocBuffer, lambda made: buffers.append(made.buffer)))
    return any(buffer.scope() == "global" for buffer in buffers)
