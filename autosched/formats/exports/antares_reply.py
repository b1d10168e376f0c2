"""Writes the replies of an Antares server, in the one form that every version of NNFusion reads.

NNFusion finds its way by searching for exact strings, so no spacing here is free to change.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from autosched.errors import BuildError
from autosched.formats.exports.kernel_source import KernelSource, sources_of
from autosched.spaces.program import OUTPUT, Program
from autosched.workloads.antares.translation import Translation
from autosched.workloads.expression.terms import TYPE_NAMES
from autosched.workloads.tensor import INT8, Tensor

BACKEND = "c-cuda"
ERROR = "[ERROR]"
COMPLETED = "Antares Tuning Completed in"

# Were this NNFusion's -fproduct_name, it would look our kernels up by their shapes alone.
_DEVICE = "autosched"
_KERNEL = "template_op_kernel"
_MEDIATE = "mediate"


def progress_lines(planned_steps: int, best_step: int, time_ms: float | None, *, done: bool) -> str:
    """Returns the lines that NNFusion makes its table of. With no steps planned there are none."""
    if not planned_steps:
        return ""
    seconds = f"{time_ms / 1e3:.6e}" if time_ms else "-1"
    return (
        f"\n// Saved Perf = {seconds} sec / run; Step Produced = {best_step}; "
        f"Planned Steps = {planned_steps};\n"
    ) + (f"// {COMPLETED} {planned_steps} steps.\n" if done else "")


def reply_source(translation: Translation, program: Program) -> str:
    """Returns the program's kernels, each with the statements that were timed."""
    inputs = _renamed(translation.inputs, "input")
    outputs = _renamed(translation.outputs, "output")
    tensors = {new: translation.inputs[old] for old, new in inputs.items()}
    tensors |= {new: translation.outputs[old] for old, new in outputs.items()}
    names = {buffer: inputs[name] for buffer, name in translation.operands.items()}
    results = OUTPUT, *translation.workload.further_outputs
    names |= zip(results, map(outputs.__getitem__, translation.results), strict=True)
    parts = [_header(tensors, list(inputs.values()), list(outputs.values()))]

    written: list[str] = []
    for number, (stage, kernel) in enumerate(zip(program.stages, sources_of(program), strict=True)):
        buffers = [*stage.reads, *stage.writes]
        for buffer in (buffer for buffer in buffers if buffer not in names):
            names[buffer] = f"{_MEDIATE}{sum(_MEDIATE in name for name in tensors)}"
            tensors[names[buffer]] = program.workspace[buffer]
        used = [names[buffer] for buffer in buffers]
        if len(program.stages) > 1:
            reads, writes = _arguments(used, list(inputs.values()), written)
            written += (name for name in writes if name not in written)
        elif any(_MEDIATE in name for name in used):
            raise BuildError("NNFusion gives a lone kernel no workspace")
        else:
            reads, writes = list(inputs.values()), list(outputs.values())
        parts.append(_kernel(f"{_KERNEL}{number}", kernel, used, reads, writes, tensors))
    return "\n".join(parts)


def _renamed(names: Iterable[str], kind: str) -> dict[str, str]:
    """Keeps NNFusion's own numbers, which may skip. Other names are numbered in their order."""
    names = list(names)
    if all(re.fullmatch(f"{kind}[0-9]+", name) for name in names):
        return {name: name for name in sorted(names, key=lambda name: int(name[len(kind) :]))}
    return {name: f"{kind}{number}" for number, name in enumerate(names)}


def _arguments(
    used: Sequence[str], inputs: Sequence[str], written: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Returns what one of several kernels lists as its inputs and as its outputs.

    NNFusion numbers the mediates anew in each call, so each lists all of the earlier ones. It also
    cannot call a kernel that lists nothing on one side.
    """
    earlier = [name for name in written if _MEDIATE in name or name in used]
    new = [name for name in used if name not in inputs and name not in written]
    reads, writes = ([*inputs, *earlier], new) if new else ([*inputs, *earlier[:-1]], earlier[-1:])
    if not reads:
        raise BuildError("NNFusion cannot call several kernels that have no input")
    return reads, writes


def _header(tensors: Mapping[str, Tensor], inputs: Sequence[str], outputs: Sequence[str]) -> str:
    def in_old_form(names: Sequence[str]) -> str:
        return ",".join(
            f"{'-'.join(map(str, tensors[name].shape))}/{TYPE_NAMES[tensors[name].dtype]}/{name}"
            for name in names
        )

    return (
        f"///{in_old_form(inputs)}:{in_old_form(outputs)}\n"
        f"// GLOBALS: {_listed(inputs, tensors)} -> {_listed(outputs, tensors)}\n"
        f"// BACKEND: {BACKEND} ({_DEVICE})\n"
        f"// BACKEND = {BACKEND} ({_DEVICE})"
    )


def _listed(names: Sequence[str], tensors: Mapping[str, Tensor]) -> str:
    return ", ".join(
        f"{name}:{TYPE_NAMES[tensors[name].dtype]}{list(tensors[name].shape)}" for name in names
    )


def _kernel(
    name: str,
    kernel: KernelSource,
    used: Sequence[str],
    reads: Sequence[str],
    writes: Sequence[str],
    tensors: Mapping[str, Tensor],
) -> str:
    """Returns one kernel's text. `used` names the tensor that each of its own parameters is."""
    # NNFusion's booleans are `char`, which C++ tells from both of the types that int8 could be.
    spelled = {
        each: f"((signed char*){each})" if tensors[each].dtype == INT8 else each for each in used
    }
    renames = dict(zip(kernel.parameters, map(spelled.__getitem__, used), strict=True))
    body = re.sub(r"\w+", lambda word: renames.get(word[0], word[0]), kernel.body)
    launch = {"blockIdx": kernel.grid, "threadIdx": kernel.block}
    extents = "".join(
        f"  // [thread_extent] {level}.{axis} = {size}\n"
        for level, sizes in launch.items()
        for axis, size in zip("xyz", sizes, strict=True)
    )
    bound = "" if kernel.portable else f"__launch_bounds__({kernel.threads}) "
    declared = ", ".join(f"{_c_type(tensors[n])}* __restrict__ {n}" for n in (*reads, *writes))
    statements = body.removeprefix("{\n")
    return (
        f"// LOCAL: {name} -- {_listed(reads, tensors)} -> {_listed(writes, tensors)}\n"
        f'extern "C" __global__ void {bound}{name}({declared}) {{\n{extents}{statements}'
    )


def _c_type(tensor: Tensor) -> str:
    if tensor.dtype == INT8:
        return "void"
    return f"{tensor.dtype.name}_t" if "int" in tensor.dtype.name else tensor.dtype.c_name
