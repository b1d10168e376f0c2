"""Reads what a command is to work on: a kernel list, or a model."""

import logging
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autosched.backends.registry import backend_of, spaces_for
from autosched.db.connection import Connection
from autosched.db.functions import add_functions
from autosched.db.graphs import add_graph
from autosched.db.inputs import InputFile, add_input
from autosched.devices.machine import Machine
from autosched.devices.precision import Products
from autosched.errors import InputError
from autosched.workloads.base import Workload
from autosched.workloads.given_shapes import Shapes, extents_of, ranged_names
from autosched.workloads.half_precision import in_precision
from autosched.workloads.kernel_list import ListedKernel, read_kernel_list
from autosched.workloads.lines import parse_line
from autosched.workloads.uses import ModelGraph, Product, Use, nnfusion_can_name

_MOST_NAME_CHARACTERS = 60

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Input:
    file: InputFile
    listed: list[ListedKernel]
    graph: ModelGraph | None = None  # It is kept for a model whose kernels may be exported.
    functions: Sequence[tuple[str, str]] = ()  # A user's own, as `db.functions` keeps them.

    def remember(self, connection: Connection, machine: Machine) -> None:
        """Stores its counts, nodes and graph, in a transaction of its own."""
        with connection.transaction():
            add_input(connection, machine, self.file, self.listed)
            if self.graph:
                add_graph(connection, self.graph)
            add_functions(connection, self.functions)


@dataclass(frozen=True)
class TvmProgram:
    """Holds a user's PrimFunc or IRModule, with what they said about it."""

    program: Any
    inputs: Any = None
    templates: bool = True

    def read(self, machine: Machine) -> Input:
        from autosched.graph.programs import read_program

        found = read_program(self.program, machine, self.inputs, templates=self.templates)
        listed = [ListedKernel(w, n, f"{found.name}, {w.name}") for w, n in found.counts.items()]
        return Input(_stand_in_file(found.name, listed), listed, functions=found.functions)


@dataclass(frozen=True)
class Submitted:
    """Holds the lines of some kernels that NNFusion submitted to a server."""

    lines: Sequence[str]

    def read(self, machine: Machine) -> Input:
        listed = [ListedKernel(w, 1, w.name) for w in map(parse_line, self.lines)]
        return Input(_stand_in_file("NNFusion's requests", listed), listed)


def _stand_in_file(name: str, listed: Sequence[ListedKernel]) -> InputFile:
    """Names an input that is no file. Its kernels tell it from others of that name."""
    lines = "\n".join(sorted(kernel.workload.line for kernel in listed))
    name = f"{name[:_MOST_NAME_CHARACTERS]} {zlib.crc32(lines.encode()):08x}"
    return InputFile(Path(name.replace("/", " ")), shapes={})


def read_input(path: Path, shapes: Shapes, machine: Machine, *, nnfusion: bool = False) -> Input:
    """Reads the kernels to search for. For NNFusion, they are the products that it looks up."""
    exports = backend_of(machine).export_constraint is not None
    if nnfusion and not exports:
        raise InputError("--nnfusion is for a GPU; add --target cuda, or name a GPU with --device")
    file = InputFile(path, shapes, nnfusion)
    if nnfusion:
        refuse_ranges(shapes, "--nnfusion")
        machine = _in_float32(machine)
    if not (is_model(path) and exports) or ranged_names(shapes):
        listed = read_kernels(path, shapes, machine)
        return Input(file, _for_nnfusion(path, listed) if nnfusion else listed)
    products = _products(path, shapes)
    if nnfusion:
        plain = {
            product: count
            for product, count in products.items()
            if product.workload and product.use is not Use.TRANSPOSED
        }
        if left_out := sum(products.values()) - sum(plain.values()):
            _log.warning("left out %d products that are transposed or of unknown sizes", left_out)
        listed = _for_nnfusion(path, _as_listed(path, plain))
    else:
        listed = read_kernels(path, shapes, machine)
    return _with_graph(file, listed, products)


def read_export_input(path: Path, shapes: Shapes, machine: Machine, *, nnfusion: bool) -> Input:
    """Reads the kernels to export. A list may name some that no template serves."""
    refuse_ranges(shapes, "export")
    file = InputFile(path, shapes, nnfusion)
    if not is_model(path) and not shapes:
        listed = read_kernel_list(path)
        return Input(file, listed if nnfusion else _in_precision(listed, machine))
    if not (is_model(path) and nnfusion):
        return Input(file, read_kernels(path, shapes, machine))
    products = _products(path, shapes)
    return _with_graph(file, _as_listed(path, products), products)


def refuse_ranges(shapes: Shapes, user: str) -> None:
    if names := ranged_names(shapes):
        raise InputError(
            f"{user} needs fixed sizes, and --shape gives {names[0]!r} a range; give it one size"
        )


def _products(path: Path, shapes: Shapes) -> Mapping[Product, int]:
    from autosched.graph.onnx.file import load_model
    from autosched.graph.onnx.products import find_products

    model = load_model(path, shapes)
    try:
        return find_products(model)
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"{path}: one of its products is invalid: {error}") from error


def _as_listed(path: Path, products: Mapping[Product, int]) -> list[ListedKernel]:
    counts = Counter[Workload]()
    for product, count in products.items():
        if product.workload:
            counts[product.workload] += count
    return [ListedKernel(w, count, f"{path}, {w.name}") for w, count in counts.items()]


def _with_graph(
    file: InputFile, listed: list[ListedKernel], products: Mapping[Product, int]
) -> Input:
    single = {name: sizes[0] for name, sizes in extents_of(file.shapes).items() if len(sizes) == 1}
    dimensions = {name: size for name, size in single.items() if isinstance(size, int)}
    named = frozenset(k.workload.base_op for k in listed if nnfusion_can_name(k.workload))
    return Input(file, listed, ModelGraph(str(file.path.absolute()), dimensions, products, named))


def _in_float32(machine: Machine) -> Machine:
    if (asked := machine.precision.products) is not Products.FLOAT32:
        _log.warning("NNFusion takes only float32 kernels, so --precision %s is left out", asked)
    return machine.allowing(replace(machine.precision, products=Products.FLOAT32))


def _for_nnfusion(path: Path, listed: Sequence[ListedKernel]) -> list[ListedKernel]:
    """Drops the epilogues, since a win without one holds for every form that NNFusion fuses."""
    kept: dict[Workload, ListedKernel] = {}
    left_out = []
    for kernel in listed:
        base_op = kernel.workload.base_op
        if nnfusion_can_name(base_op):
            merged = kept.setdefault(base_op, ListedKernel(base_op, 0, kernel.where))
            merged.count += kernel.count
            merged.nodes += kernel.nodes
        else:
            left_out.append(kernel.workload.name)
    if not kept:
        raise InputError(f"NNFusion can take no kernel of {path}; leave out --nnfusion")
    if left_out:
        _log.warning("left out what NNFusion cannot take: %s", "; ".join(left_out))
    return list(kept.values())


def is_model(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def read_kernels(path: Path, shapes: Shapes, machine: Machine) -> list[ListedKernel]:
    """Returns the kernels of a list or a model, each of which a template serves."""
    if is_model(path):
        from autosched.graph.extract import extract_kernels

        if not (listed := extract_kernels(path, shapes, machine)):
            raise InputError(f"{path} has no operator to tune")
        return listed
    if shapes:
        raise InputError(f"--shape is for an ONNX model, and {path} does not end in .onnx")
    listed = _in_precision(read_kernel_list(path), machine)
    for kernel in listed:
        try:
            spaces_for(kernel.workload, machine)
        except InputError as error:
            raise InputError(f"{kernel.where}: {error}") from None
    return listed


def _in_precision(listed: list[ListedKernel], machine: Machine) -> list[ListedKernel]:
    if machine.precision.products is Products.FLOAT32:
        return listed
    keeps_tensors = backend_of(machine).lists_keep_float32
    kept: dict[Workload, ListedKernel] = {}
    for kernel in listed:
        workload = in_precision(
            kernel.workload, machine.precision.products, keeps_tensors=keeps_tensors
        )
        kept.setdefault(workload, ListedKernel(workload, 0, kernel.where)).count += kernel.count
    return list(kept.values())


def refuse_impossible(listed: Sequence[ListedKernel], most_tensor_bytes: int) -> None:
    for kernel in listed:
        if kernel.workload.tensor_bytes > most_tensor_bytes:
            raise InputError(
                f"{kernel.where}: this kernel cannot fit in memory: its tensors take "
                f"{kernel.workload.tensor_bytes / 2**30:,.1f} GiB, and there is room to tune "
                f"{most_tensor_bytes / 2**30:.1f} GiB of them; "
                "make it smaller, or use a larger machine"
            )
