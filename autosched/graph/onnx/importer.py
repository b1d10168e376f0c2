"""Converts ONNX to Relax, node by node: by our converter if there is one, and else by TVM's."""

import math
import re
import warnings
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm
from onnx import helper, numpy_helper
from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import onnx_input

from autosched.errors import InputError
from autosched.graph.onnx.agreement import align_operands, with_empty_sums
from autosched.graph.onnx.converters import CONVERTERS
from autosched.graph.onnx.converters.loops import convert_loop, convert_scan
from autosched.graph.onnx.converters.node import (
    Node,
    Requirement,
    constant,
    describe,
    dtype_of,
    fixed_shape,
    is_constant,
)
from autosched.graph.onnx.dimensions import input_shapes, ranges_of
from autosched.graph.onnx.file import opset_of, simplified, upgraded
from autosched.graph.onnx.forms import (
    FORMS,
    SERIAL_OPERATORS,
    STANDARD_DOMAINS,
    operator_of,
    unsupported_parts,
)
from autosched.graph.onnx.group_norms import with_group_norms_spelt_out
from autosched.graph.onnx.inference import expect_type, folded, output_types
from autosched.graph.onnx.qdq import as_qdq
from autosched.graph.onnx.quantized_padding import fold_padding
from autosched.graph.onnx.ranged_moves import RANGED_CONVERTERS
from autosched.graph.onnx.size_arithmetic import SizeTensor, as_tensor, fold_sizes
from autosched.graph.onnx.walk import all_nodes, in_order, input_types
from autosched.graph.symbols import Symbols
from autosched.workloads.ranges import UnknownSizeError, is_fixed

_DOMAINS = (*STANDARD_DOMAINS, "com.microsoft")
_MOST_NAMED_NODES = 5
_QUANTIZED_OPERATOR = re.compile("^Q[A-Z]|Quantize|Integer|NBits|NhwcMaxPool")
_ASSERT_EQUAL = 0  # A code of `vm.builtin.match_shape`.


def to_relax(path: Path, model: onnx.ModelProto) -> Any:
    return import_model(path, model)[0]


def import_model(path: Path, model: onnx.ModelProto) -> tuple[Any, dict[str, str]]:
    """Returns the module, and by its name the tensor of the file that each variable stands for."""
    local = {function.domain for function in model.functions}
    _refuse(path, [n for n in all_nodes(model.graph) if n.domain not in (*_DOMAINS, *local)])
    simple = simplified(path, as_qdq(with_group_norms_spelt_out(upgraded(path, model))))
    fold_padding(simple.graph)
    _refuse(path, [node for node in all_nodes(simple.graph) if operator_of(node) not in FORMS])
    importer = _Importer(path, simple, written=model)
    with warnings.catch_warnings(action="ignore"):
        module = importer.module()
    written = {name for node in all_nodes(model.graph) for name in node.output}
    return module, {name: tensor for name, tensor in importer.tensors.items() if tensor in written}


def refuse_serial_operators(path: Path, model: onnx.ModelProto, device_noun: str) -> None:
    """Refuses the operators whose only kernel is serial, for a device that cannot run one.

    Such a device is refused a float64 model too, since no test has run one there.
    """
    for name, (_, dtype) in input_types(model).items():
        if dtype == np.float64:
            raise InputError(
                f"{path}: {name!r} has the dtype float64, which is unsupported on a {device_noun}; "
                "export the model in float32"
            )
    nodes = [node for node in all_nodes(model.graph) if operator_of(node) in SERIAL_OPERATORS]
    _refuse(path, nodes, f" on a {device_noun}")


def _refuse(path: Path, nodes: list[onnx.NodeProto], where: str = "") -> None:
    if nodes:
        operators = ", ".join(sorted(set(map(operator_of, nodes))))
        named = ", ".join(map(describe, nodes[:_MOST_NAMED_NODES]))
        unnamed = len(nodes) - _MOST_NAMED_NODES
        more = f" and {unnamed} more" if unnamed > 0 else ""
        remedy = "export the model without it, or split the model there"
        if all(_QUANTIZED_OPERATOR.search(node.op_type) for node in nodes):
            remedy = "start from the float model, and quantize it with `autosched quantize`"
        raise InputError(
            f"{path}: unsupported operator {operators}{where}, in {named}{more}; {remedy}"
        )


class _Importer:
    def __init__(self, path: Path, model: onnx.ModelProto, written: onnx.ModelProto) -> None:
        self._path = path
        self._model = model
        self._opset = opset_of(model)
        self._written_opset = opset_of(written)
        self._input_shapes = input_shapes(written)
        self._symbols = Symbols(ranges_of(written))
        self._builder = relax.BlockBuilder()
        self._values = ChainMap[str, Any]()
        self.tensors: dict[str, str] = {}
        self._used = {name for node in all_nodes(model.graph) for name in node.input}

    def module(self) -> Any:
        graph, builder = self._model.graph, self._builder
        parameters = []
        for number, entry in enumerate(graph.input):
            tensor = entry.type.tensor_type
            shape = self._input_shapes[entry.name]
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
            name = entry.name if entry.name.isidentifier() else f"input_{number}"
            kind = relax.TensorType(self._symbols.expressions(shape), dtype)
            parameters.append(relax.Var(name, kind))
            is_empty = 0 in shape and is_fixed(*shape)
            self._values[entry.name] = _empty(shape, dtype) if is_empty else parameters[-1]
        builder.begin_scope(parameters)
        body = self._after_checks(self._symbols.range_checks(), self._body(graph))
        main = relax.Function(parameters, body, is_pure=False)
        builder.end_scope()
        main = main.with_attr({"global_symbol": "main", "num_input": len(parameters)})
        builder.add_func(builder.normalize(main), "main")
        for name, function in builder.get().functions_items():
            if isinstance(function, relax.Function):
                bounded = function.with_attr(self._symbols.bounds) if self._symbols else function
                builder.update_func(name, _WithoutEmptyConstants().visit_expr(bounded))
        return builder.get()

    def _body(self, graph: onnx.GraphProto) -> Any:
        self._builder._begin_binding_block()
        self._values = self._values.new_child()
        outer_conditions, self._symbols.conditions = self._symbols.conditions, {}
        try:
            result = self._graph(graph)
            checks = self._symbols.condition_checks()
        finally:
            self._symbols.conditions = outer_conditions
            self._values = self._values.parents
            block = self._builder._end_block()
        return self._after_checks(checks, self._builder.normalize(relax.SeqExpr([block], result)))

    def _after_checks(self, checks: list[tuple[Any, str]], body: Any) -> Any:
        """Returns a body that runs only if each of these expressions of sizes is zero."""
        if not checks:
            return body
        self._builder._begin_binding_block()
        for excess, message in checks:
            self._expect_zero(relax.ShapeExpr([excess]), message)
        blocks = [self._builder._end_block(), *body.blocks]
        return self._builder.normalize(relax.SeqExpr(blocks, body.body))

    def _graph(self, graph: onnx.GraphProto) -> Any:
        """Emits a graph's nodes and then its run-time checks, and returns its result."""
        self._used |= {entry.name for entry in graph.output}
        for tensor in graph.initializer:
            self._values[tensor.name] = constant(numpy_helper.to_array(tensor))
        requirements: list[Requirement] = []
        # ONNX Runtime's quantizer can put an If before the nodes that its branches read.
        for node in in_order(graph):
            with self._blaming(node):
                results = self._node(node, requirements)
            self._values.update(results)
            for name, value in results.items():
                if isinstance(value, relax.Var):
                    self.tensors.setdefault(value.name, name)
        outputs = [self._tensor(entry.name) for entry in graph.output]
        result = self._builder.normalize(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
        # At the end, the checks neither keep kernels from fusing nor make a GPU wait midway.
        for requirement in requirements:
            self._enforce(requirement)
        return result

    @contextmanager
    def _blaming(self, node: onnx.NodeProto) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # TVM's converters raise every kind.
            cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
            raise InputError(
                f"{self._path}: unsupported form of the operator {node.op_type}: {cause}. "
                f"Change {describe(node)}, or split the model there"
            ) from error

    def _node(self, proto: onnx.NodeProto, requirements: list[Requirement]) -> dict[str, Any]:
        """Returns the value of each output that something uses."""
        if proto.op_type in ("LayerNormalization", "MaxPool") or proto.domain == "com.microsoft":
            while len(proto.output) > 1 and proto.output[-1] not in self._used - {""}:
                proto.output.pop()
        if parts := unsupported_parts(proto, self._opset):
            raise ValueError(f"it uses {', '.join(parts)}")
        if proto.op_type == "If":
            return self._named(proto, self._branches(proto))
        if proto.op_type in ("Loop", "Scan"):
            return self._named(proto, self._loop(proto, requirements))
        if self._symbols and (ranged := self._ranged_node(proto, requirements)):
            return ranged
        inputs = {name: self._tensor(name) for name in proto.input if name}
        types = output_types(proto, inputs, self._opset)
        if types and set(types) == set(proto.output) - {""}:
            if all(shape and math.prod(shape) == 0 for _, shape in types.values()):
                return {name: _empty(shape, dtype) for name, (dtype, shape) in types.items()}
            if all(map(is_constant, inputs.values())) and not _gives_weights(proto, inputs):
                values = folded(proto, inputs, types, self._model.opset_import)
                return dict(zip(types, values, strict=True))
        node = self._node_of(proto, inputs, requirements)
        if self._symbols:
            with suppress(UnknownSizeError):
                align_operands(node)
        converter = CONVERTERS.get(operator_of(proto))
        result = converter(node) if converter else node.by_tvm()
        if self._symbols:
            with suppress(UnknownSizeError):
                result = with_empty_sums(node, result)
        outputs = self._named(proto, result)
        for name in outputs.keys() & types.keys():
            # For windows, ONNX's own sizes depend on the opset where ONNX Runtime's do not.
            expect_type(name, outputs[name], types[name], with_shape=not converter)
        if self._symbols:
            _require_sizes(node, outputs.values())
        return outputs

    def _ranged_node(
        self, proto: onnx.NodeProto, requirements: list[Requirement]
    ) -> dict[str, Any] | None:
        """Folds or converts a node that works on sizes with ranges, or else returns None."""
        inputs = {name: self._values[name] for name in proto.input if name}
        if all(fixed_shape(value) is not None for value in inputs.values()):
            return None
        node = self._node_of(proto, inputs, requirements)
        with suppress(UnknownSizeError):
            return {proto.output[0]: fold_sizes(node)}
        if converter := RANGED_CONVERTERS.get(operator_of(proto)):
            with suppress(UnknownSizeError):
                return self._named(proto, converter(node))
        return None

    def _tensor(self, name: str) -> Any:
        """Returns a value as Relax holds it, though it may so far be only a list of sizes."""
        value = self._values[name]
        if isinstance(value, SizeTensor):
            return as_tensor(self._node_of(onnx.NodeProto(), {}, []), value)
        return value

    def _node_of(
        self, proto: onnx.NodeProto, inputs: dict[str, Any], requirements: list[Requirement]
    ) -> Node:
        return Node(
            proto=proto,
            inputs=onnx_input(inputs.get(name) for name in proto.input),
            attributes={a.name: helper.get_attribute_value(a) for a in proto.attribute},
            builder=self._builder,
            opset=self._opset,
            written_opset=self._written_opset,
            requirements=requirements,
            symbols=self._symbols,
        )

    def _named(self, proto: onnx.NodeProto, result: Any) -> dict[str, Any]:
        if isinstance(result, relax.Expr):
            result = self._builder.normalize(result)
        if isinstance(getattr(result, "ty", None), relax.TupleType):
            if not isinstance(result, relax.Tuple):
                whole = self._builder.emit(result)
                parts = [self._builder.emit(whole[n]) for n in range(len(whole.ty.fields))]
                result = self._builder.normalize(relax.Tuple(parts))
            if not _gives_sequence(proto):
                pairs = zip(proto.output, result.fields, strict=False)
                return {name: self._bound(value) for name, value in pairs if name}
        return {proto.output[0]: self._bound(result)}

    def _bound(self, value: Any) -> Any:
        is_work = isinstance(value, relax.Call | relax.If | relax.TupleGetItem)
        if is_work and isinstance(value.ty, relax.TensorType):
            return self._builder.emit(value)
        return value

    def _branches(self, proto: onnx.NodeProto) -> Any:
        """Converts an If so that one branch runs. TVM would run both, and only then choose."""
        graphs = {attribute.name: attribute.g for attribute in proto.attribute}
        condition = self._values[proto.input[0]]
        if is_constant(condition):
            return self._graph(graphs["then_branch" if condition.value.numpy() else "else_branch"])
        if fixed_shape(condition) != ():
            condition = self._builder.emit(relax.op.reshape(condition, ()))
        then_body = self._body(graphs["then_branch"])
        else_body = self._body(graphs["else_branch"])
        return relax.If(condition, then_body, else_body)

    def _loop(self, proto: onnx.NodeProto, requirements: list[Requirement]) -> Any:
        inputs = {name: self._tensor(name) for name in proto.input if name}
        node = self._node_of(proto, inputs, requirements)
        if proto.op_type == "Scan":
            return convert_scan(node, self._inline)
        given = self._values.get(proto.input[0])
        count = None
        if isinstance(given, SizeTensor):
            count = self._symbols.expression(self._symbols.maximum(given.values.item(), 0))
        return convert_loop(node, self._inline, count)

    def _inline(self, graph: onnx.GraphProto, inputs: Sequence[Any]) -> list[Any]:
        """Emits a loop's body for these inputs, and returns its outputs."""
        names = (entry.name for entry in graph.input)
        self._values = self._values.new_child(dict(zip(names, inputs, strict=True)))
        try:
            body = self._body(graph)
        finally:
            self._values = self._values.parents
        for block in body.blocks:
            for binding in block.bindings:
                self._builder.emit_normalized(binding)
        return list(body.body.fields) if len(graph.output) > 1 else [body.body]

    def _enforce(self, requirement: Requirement) -> None:
        """Emits a requirement as TVM's own check of a shape, which every device's runtime has."""
        read = relax.ExternFunc("vm.builtin.tensor_to_shape")
        failures = relax.Call(read, [requirement.failures], ty_args=[relax.ShapeType(ndim=1)])
        self._expect_zero(failures, requirement.message)

    def _expect_zero(self, count: Any, message: str) -> None:
        """Emits a check of a count, which is held as a shape of one axis."""
        expected = [relax.prim_value(number) for number in (1, _ASSERT_EQUAL, 0)]
        arguments = [count, relax.op.null_value(), *expected, tvm.ir.StringImm(f"{message}.")]
        compare = relax.ExternFunc("vm.builtin.match_shape")
        self._builder.emit(relax.Call(compare, arguments, ty_args=[relax.TupleType([])]))


@relax.expr_functor.mutator
class _WithoutEmptyConstants(relax.PyExprMutator):
    """Replaces each constant of no elements, which TVM can save but cannot load again."""

    def visit_generic_const_(self, value: Any) -> Any:
        shape = fixed_shape(value)
        return relax.op.zeros(shape, value.ty.dtype) if shape and 0 in shape else value


def _require_sizes(node: Node, outputs: Iterable[Any]) -> None:
    """Rules out the sizes that make a result's negative, as a window wider than its image does."""
    for output in outputs:
        with suppress(UnknownSizeError):
            for size in node.symbols.shape(output):
                node.require_at_least(size, 0, "its input is too small")


def _gives_weights(node: onnx.NodeProto, inputs: dict[str, Any]) -> bool:
    """Tells whether the node dequantizes weights, which must keep their bytes for INT8 kernels."""
    if node.op_type != "DequantizeLinear":
        return False
    codes = inputs[node.input[0]]
    return dtype_of(codes) in ("uint8", "int8") and len(fixed_shape(codes) or ()) > 1


def _gives_sequence(node: onnx.NodeProto) -> bool:
    passes_one_on = node.op_type in ("Identity", "If", "Optional", "OptionalGetElement")
    return "Sequence" in node.op_type or (passes_one_on and len(node.output) == 1)


def _empty(shape: Any, dtype: str) -> Any:
    return constant(np.zeros(shape, dtype))
