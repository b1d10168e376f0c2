"""Writes loops in Relax, which has only calls and branches.

A loop is two functions. Its *step* is the body, and is planned and tuned like `main`. Its *span*
runs a range of steps by running each half of it. The virtual machine has no tail calls, and
halving keeps the calls less than 64 deep for any number of steps.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tvm
from tvm import relax, s_tir, te, tirx
from tvm.relax import op
from tvm.relax.op.vm import alloc_storage

from autosched.graph.nodes import CALLS
from autosched.graph.onnx.converters.node import Node, dtype_of, shape_of
from autosched.workloads.ranges import TYPICAL, UnknownSizeError, size_at

# A body gets the step's number and the states, and gives the next states and each output's row.
Body = Callable[[Any, list[Any]], tuple[list[Any], list[Any]]]
_BATCH = 16  # A span runs this many steps in a row, since its own call costs as much as a step's.
_FIRST_DEVICE = 0
_ANY = relax.AnyType()


class Step:
    """Builds a step. Within `with`, the builder emits into it, and may read any outer variable."""

    def __init__(self, builder: Any) -> None:
        self.index = tirx.Var("_step", "int64")
        self.states: list[Any] = []
        self.results: list[Any] = []  # The next value of each state.
        self._builder = builder
        self._own_symbols = {self.index}
        self._block: Any = None

    def __enter__(self) -> "Step":
        self._builder.begin_scope([self.index])
        self._builder._begin_binding_block()
        return self

    def __exit__(self, *_: object) -> None:
        self._block = self._builder._end_block()
        self._builder.end_scope()

    def state(self, kind: Any) -> Any:
        self.states.append(relax.Var("state", kind))
        return self.states[-1]

    def varying_size(self) -> Any:
        """Returns a size for a state's type, which may differ from step to step."""
        size = tirx.Var("_varying", "int64")
        self._own_symbols.add(size)
        return size

    def outer_type(self, kind: Any) -> Any:
        """Returns a state's type after the loop, with a new symbol for each varying size."""
        sizes = [
            tirx.Var("_size", "int64") if size in self._own_symbols else size
            for size in kind.shape.values
        ]
        return relax.TensorType(sizes, kind.dtype)

    def decides_shape_of(self, tensor: Any) -> bool:
        """Tells whether a tensor's shape may differ from step to step, once the step is built."""
        if not isinstance(tensor.ty.shape, relax.ShapeExpr):
            return True
        casts = (each for each in self._block.bindings if isinstance(each, relax.MatchCast))
        found = set(_symbols_of(cast.var for cast in casts))
        found -= set(_symbols_of([*self.states, *self._captured()]))
        return bool((found | self._own_symbols) & set(_symbols_of([tensor])))

    def _captured(self) -> list[Any]:
        read = relax.analysis.free_vars(relax.SeqExpr([self._block], relax.Tuple(self.results)))
        own = set(self.states)
        return [each for each in read if each not in own and not tvm.ir.is_prim_var(each)]

    def function(self) -> tuple[Any, list[Any]]:
        """Returns the function, and the outer values that it takes after its number and states."""
        result = relax.Tuple(self.results)
        captured = self._captured()
        typed = [*self.states, *captured]
        # The span passes tensors without their types, which spares each of its calls the checks.
        parameters = [relax.Var(each.name, _ANY) for each in typed]
        casts = [
            relax.MatchCast(each, parameter, each.ty)
            for each, parameter in zip(typed, parameters, strict=True)
        ]
        body = relax.SeqExpr([relax.BindingBlock([*casts, *self._block.bindings])], result)
        returned = relax.TupleType([_ANY] * len(self.results))

        def taking(*more: Any) -> Any:
            return relax.Function([self.index, *parameters, *more], body, returned, is_pure=False)

        symbols = [*_symbols_of(typed), *relax.analysis.free_symbolic_vars(taking())]
        outer = [size for size in dict.fromkeys(symbols) if size not in self._own_symbols]
        if not outer:
            return relax.utils.copy_with_new_vars(taking()), captured
        sizes = relax.ShapeExpr(outer)
        return relax.utils.copy_with_new_vars(taking(relax.Var("sizes", sizes.ty))), [
            *captured,
            sizes,
        ]


def _symbols_of(values: Iterable[Any]) -> list[Any]:
    return [size for each in values for size in relax.analysis.tir_vars_in_type(each.ty)]


def scan(
    node: Node, count: Any, states: Sequence[Any], body: Body, *, backwards: bool = False
) -> tuple[list[Any], list[Any]]:
    """Runs the body `count` times. Returns the last states, and each output's rows as one tensor.

    Going `backwards`, the step's number counts down. It is always the number of the step's rows.
    """
    builder = node.builder
    with Step(builder) as step:
        number = count - 1 - step.index if backwards else step.index
        following, rows = body(number, [step.state(state.ty) for state in states])
        step.results += following
        for row in rows:
            stack = step.state(stacked_type(count, row))
            step.results.append(with_row(builder, stack, number, row))
    kinds = [state.ty for state in step.states]
    stacks = [allocated(builder, kind) for kind in kinds[len(states) :]]
    last = repeat(builder, step, count, [*states, *stacks], calls=typical_count(node, count))
    last = list(map(builder.match_cast, last, kinds))
    return last[: len(states)], last[len(states) :]


def typical_count(node: Node, count: Any) -> int:
    """Returns a count at the sizes that a model is timed at, or 1 if only its values can tell."""
    try:
        size = node.symbols.size(count)
    except UnknownSizeError:
        return 1
    return max(1, size_at(size, TYPICAL))


def repeat(
    builder: Any,
    step: Step,
    count: Any,
    states: Sequence[Any],
    *,
    stops: bool = False,
    calls: int = 1,
) -> list[Any]:
    """Emits a loop, and returns its last states without their types.

    If it `stops`, its first state is a boolean, and it ends as soon as that is false.
    """
    function, captured = step.function()
    function = function.with_attr(CALLS, calls)
    _multiply_inner_calls(builder, function, calls)
    callee = _declared(builder, "loop_step", function)
    builder.update_func(callee, function)
    span = _span(builder, callee, len(states), captured, stops=stops)
    bounds = [relax.prim_value(0), relax.prim_value(count)]
    last = builder.emit(relax.Call(span, [*bounds, *states, *captured]))
    return [builder.emit(last[number]) for number in range(len(states))]


def _multiply_inner_calls(builder: Any, function: Any, factor: int) -> None:
    module = builder.get()
    waiting, seen = list(relax.analysis.all_global_vars(function)), set()
    while waiting:
        name = waiting.pop()
        inner = module[name]
        if isinstance(inner, relax.Function) and name not in seen:
            seen.add(name)
            waiting.extend(relax.analysis.all_global_vars(inner))
            if CALLS in inner.attrs:
                builder.update_func(name, inner.with_attr(CALLS, factor * int(inner.attrs[CALLS])))


def _span(builder: Any, step: Any, state_count: int, outer: list[Any], *, stops: bool) -> Any:
    """Adds the function that runs `count` steps from `first` on, and returns its name."""
    first, count = tirx.Var("_first", "int64"), tirx.Var("count", "int64")
    states = [relax.Var("state", _ANY) for _ in range(state_count)]
    captured = [
        relax.Var(
            "captured", relax.ShapeType(ndim=len(x)) if isinstance(x, relax.ShapeExpr) else _ANY
        )
        for x in outer
    ]
    parameters = [first, count, *states, *captured]
    returned = relax.TupleType([_ANY] * state_count)

    def function_of(body: Any) -> Any:
        return relax.Function(parameters, body, returned, is_pure=False)

    unchanged = relax.Tuple(states)
    span = _declared(builder, "loop_span", function_of(unchanged))

    def in_turn(*calls: Sequence[Any]) -> Any:
        """Returns calls that each take the states from the one before. Each names its callee."""
        bindings, current = [], states
        for callee, *numbers in calls:
            result = relax.Var("states", returned)
            call = relax.Call(callee, [*numbers, *current, *captured])
            bindings.append(relax.VarBinding(result, call))
            current = [relax.TupleGetItem(result, number) for number in range(state_count)]
        return relax.SeqExpr([relax.BindingBlock(bindings)], bindings[-1].var)

    half = count // 2
    if not stops:  # The first half is then made of whole batches.
        half = tirx.Select(count > _BATCH, tirx.ceildiv(half, _BATCH) * _BATCH, half)
    halves = in_turn([span, first, half], [span, first + half, count - half])
    body = relax.If(count > 1, halves, relax.If(count > 0, in_turn([step, first]), unchanged))
    if stops:
        goes_on = relax.Var("goes_on", relax.TensorType((), "bool"))
        typed = relax.BindingBlock([relax.MatchCast(goes_on, states[0], goes_on.ty)])
        body = relax.SeqExpr([typed], relax.If(goes_on, body, unchanged))
    else:
        batch = in_turn(*([step, first + number] for number in range(_BATCH)))
        body = relax.If(tirx.EQ(count, tirx.IntImm("int64", _BATCH)), batch, body)
    builder.update_func(span, relax.BlockBuilder().normalize(function_of(body)))
    return span


def _declared(builder: Any, name: str, function: Any) -> Any:
    """Returns a new name that has the function's type. `add_func` would merge equal functions."""
    taken = {variable.name_hint for variable in builder.get().get_global_vars()}
    names = (f"{name}_{number}" for number in range(len(taken) + 1))
    variable = relax.GlobalVar(next(name for name in names if name not in taken))
    relax.expr._update_type(variable, function.ty)
    return variable


def stacked_type(count: Any, row: Any) -> Any:
    return relax.TensorType([count, *shape_of(row)], dtype_of(row))


def allocated(builder: Any, kind: Any) -> Any:
    """Emits a tensor to write in place. Zeros could be folded into a constant that runs share."""
    dtype = tvm.ir.GenericConst(tvm.DataType(str(kind.dtype)), _ANY)
    storage = builder.emit(alloc_storage(kind.shape, _FIRST_DEVICE, dtype))
    offset = relax.prim_value(0)
    view = op.call_pure_packed(
        "vm.builtin.alloc_tensor", storage, offset, kind.shape, dtype, ty_args=kind
    )
    return builder.emit(view)


def row_of(builder: Any, tensor: Any, number: Any, axis: int = 0) -> Any:
    """Emits a copy of one slice of the tensor, without the axis."""

    def row(source: Any, place: Any) -> Any:
        shape = [size for other, size in enumerate(source.shape) if other != axis]
        return te.compute(shape, lambda *at: source(*at[:axis], place, *at[axis:]), name="row")

    return builder.emit_te(row, tensor, number, primfunc_name_hint="row")


def with_row(builder: Any, stack: Any, number: Any, row: Any) -> Any:
    """Emits a write of one row in place, and returns the stack."""
    function = builder.add_func(_row_writer(shape_of(row), dtype_of(row)), "write_row")
    arguments = [stack, row, relax.prim_value(number)]
    return builder.emit(op.call_tir_inplace(function, arguments, 0, stack.ty))


def _row_writer(sizes: Sequence[Any], dtype: str) -> Any:
    shape = [
        tirx.IntImm("int64", size) if isinstance(size, int) else tirx.Var("_size", "int64")
        for size in sizes
    ]
    stack = tirx.decl_buffer([tirx.Var("rows", "int64"), *shape], dtype, "stack")
    row = tirx.decl_buffer(shape, dtype, "row")
    number = tirx.Var("number", "int64")
    zero = tirx.IntImm("int64", 0)
    # A GPU's schedule needs a loop, even for a scalar.
    extents = shape or [tirx.IntImm("int64", 1)]
    loops = [tirx.Var("i", "int64") for _ in extents]
    axes = [
        tirx.IterVar(tvm.ir.Range(zero, extent), tirx.Var("at", "int64"), tirx.IterVar.DataPar)
        for extent in extents
    ]
    at = [axis.var for axis in axes[: len(shape)]]
    store = tirx.BufferStore(stack, row[tuple(at)], [number, *at])
    bare = s_tir.SBlock(axes, [], [], "write_row", store)
    reads, writes = s_tir.analysis.get_sblock_read_write_region(bare, {stack: stack, row: row})
    body = s_tir.SBlockRealize(loops, True, s_tir.SBlock(axes, reads, writes, "write_row", store))
    for loop, extent in reversed(list(zip(loops, extents, strict=True))):
        body = tirx.For(loop, zero, extent, tirx.ForKind.SERIAL, body)
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    return tirx.PrimFunc([stack, row, number], root).with_attr(
        {"tirx.noalias": True, "s_tir": True}
    )
