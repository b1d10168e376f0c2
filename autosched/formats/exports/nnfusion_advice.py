"""Tells the user how to run NNFusion on an export, and which of its own traps remain."""

import os
import pwd
import shlex
from collections.abc import Sequence
from pathlib import Path

from autosched.devices.gpu import Gpu
from autosched.formats.exports.nnfusion_ops import CONV_ADD_RELU, MAIN, OSDI20, Operator
from autosched.formats.exports.settings import KERNEL_JSON, ExportSettings
from autosched.workloads.uses import ModelGraph, Use

_PROJECT = "nnfusion_rt/cuda_codegen"


def flags(gpu: Gpu, settings: ExportSettings) -> str:
    if settings.branch == MAIN:
        branch_flag = f"-fkernel_cache_path={shlex.quote(str(settings.output.absolute()))}"
    else:
        branch_flag = "-fblockfusion_level=0"
    return " ".join(
        [
            branch_flag,
            # Unless a bias is folded to a constant, the pattern pass crashes on it.
            "-fconst_folding_backend=CPU",
            f"-fproduct_name={shlex.quote(gpu.name)}",
            "-fpattern_substitution=true",
            f"-fbiasadd_fix={str(settings.adds_bias).lower()}",
        ]
    )


def commands(gpu: Gpu, graphs: Sequence[ModelGraph], settings: ExportSettings) -> list[str]:
    """Returns the shell commands that generate a model's project, and then build it."""
    lines = []
    output = settings.output.absolute()
    cache = _default_cache()
    if settings.format != KERNEL_JSON and settings.branch == OSDI20 and output != cache:
        lines.append(
            shlex.join(["install", "-D", "-m644", "--backup=numbered", str(output), str(cache)])
        )
    lines.append(f"nnfusion {shlex.join(_model_arguments(graphs))} {flags(gpu, settings)}")
    # The project's own list of architectures ends before the A100.
    arch = f"-gencode arch=compute_{gpu.capability},code=sm_{gpu.capability}"
    if settings.branch == MAIN:
        configure = f"cmake -DCUDA_ARCH='{arch}' ."
    else:
        configure = f"sed -i -E 's/-gencode arch=\\w+,code=\\w+/{arch}/g' CMakeLists.txt && cmake ."
    if gpu.capability:
        lines.append(f"(cd {_PROJECT} && {configure} && make -j)")
    return lines


def _default_cache() -> Path:
    """Returns NNFusion's own cache, in the password file's home folder whatever $HOME says."""
    try:
        home = pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:  # A container's user may have no entry.
        home = os.environ.get("HOME", "/")
    return Path(home, ".cache/nnfusion/kernel_cache.db")


def _model_arguments(graphs: Sequence[ModelGraph]) -> list[str]:
    if len({graph.path for graph in graphs}) != 1:
        return ["model.onnx", "-f", "onnx"]
    path = Path(graphs[-1].path)
    dimensions = graphs[-1].dimensions
    arguments = [str(path) if path.exists() else path.name, "-f", "onnx"]
    if dimensions:
        arguments += ["-p", ";".join(f"{name}:{size}" for name, size in dimensions.items())]
    return arguments


def notes(
    written: Sequence[Operator], graphs: Sequence[ModelGraph], settings: ExportSettings
) -> list[str]:
    op_types = {operator.op_type for operator in written}
    sentences = []
    if graphs:
        names = ", ".join(dict.fromkeys(Path(graph.path).name for graph in graphs))
        sentences.append(f"The export was checked against the graph of {names}, and no other.")
    else:
        sentences.append(
            "The export was not checked against a graph; --list MODEL.onnx does that. Put your "
            "model in the place of model.onnx below, with -f tensorflow for a frozen graph."
        )
    if CONV_ADD_RELU in op_types:
        sentences += [
            _add_form_note(settings),
            f"NNFusion crashes if it fuses {Use.SECOND_RELU}, where a convolution with no bias is "
            "the second operand. A graph that has one needs -fpattern_substitution=false.",
        ]
    if "Dot" in op_types and not graphs:
        sentences.append(
            "A Dot serves only a plain product of two matrices. The count of layers is too high if "
            f"the model has {Use.TRANSPOSED}, or a MatMul of higher rank: those stay with cuBLAS."
        )
    if settings.format == KERNEL_JSON:
        sentences.append(
            "First load this file with insert_db.sh, which only the osdi20 branch has. The main "
            "branch's importer loses every fused kernel, so for main use --format nnfusion."
        )
    if settings.branch == OSDI20:
        sentences.append(
            "Leave block fusion off: with it, osdi20 lets spare threads skip a kernel's barriers."
        )
    return sentences


def _add_form_note(settings: ExportSettings) -> str:
    if settings.adds_bias:
        return (
            "The Add_Relu kernels add a bias by channel, and are wrong without -fbiasadd_fix=true. "
            f"A graph with {Use.TENSOR_RELU} crashes or goes wrong, and needs --add-form tensor."
        )
    return (
        "The Add_Relu kernels add a whole tensor, which serves a bias too. A graph that is "
        "compiled with -fbiasadd_fix=true goes wrong, and needs --add-form bias."
    )
