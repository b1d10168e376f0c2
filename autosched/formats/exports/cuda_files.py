"""Writes kernels as plain CUDA files, with a manifest that says how to launch each."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from autosched.errors import InputError
from autosched.formats.exports.kernel_source import KernelSource, identifier, sources_of
from autosched.formats.exports.selection import Selected
from autosched.spaces.program import OUTPUT, Stage
from autosched.system.output import write_whole
from autosched.workloads.elements import TYPE_WORDS
from autosched.workloads.tensor import CHANNELS_LAST

MANIFEST = "kernels.json"
_OUR_FILE = re.compile(r"[a-z0-9_]+_[0-9a-f]{8}\.cu")


def write_cuda_files(folder: Path, device: str, kernels: Sequence[Selected]) -> None:
    """Writes a file for each kernel and a manifest, and removes what only the last one listed."""
    if folder.exists() and not folder.is_dir():
        raise InputError(
            f"{folder} is a file, and --format cuda writes a folder; name another with -o"
        )
    earlier = set()
    with suppress(OSError, ValueError, LookupError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_text())
        earlier = {str(row["file"]) for row in manifest["kernels"]}
    listed = []
    for selected in kernels:
        description, source = _cuda_file(selected)
        write_whole(folder / description["file"], source)
        listed.append(description)
    write_whole(folder / MANIFEST, json.dumps({"device": device, "kernels": listed}, indent=2))
    for name in filter(_OUR_FILE.fullmatch, earlier - {row["file"] for row in listed}):
        (folder / name).unlink(missing_ok=True)


def _cuda_file(selected: Selected) -> tuple[dict[str, Any], str]:
    workload, program = selected.workload, selected.program
    assert program and selected.schedule
    stem = identifier(workload)
    stages = list(zip(program.stages, sources_of(program), strict=True))
    launches = [_launch(f"{stem}_{stage.name}", stage, kernel) for stage, kernel in stages]
    weights = workload.constants.get("weights")
    tensors = workload.inputs | {OUTPUT: workload.output}
    description = {
        "workload": workload.line,
        "file": f"{stem}.cu",
        "launches": launches,
        "weight_moves": program.packings["weights"].steps(weights.shape) if weights else [],
        "channels_last": [name for name, t in tensors.items() if t.layout == CHANNELS_LAST],
        "counters": list(program.counters),
        "schedule": selected.schedule.as_dict(),
        "origin": selected.origin,
        "time_ms": selected.time_ms,
        "library_ms": selected.library_ms,
    }
    time = f"{selected.time_ms:.4f} ms ({selected.origin})" if selected.time_ms else "none"
    parts = [f"// {workload.line}\n// Time: {time}; {selected.standing}.\n"]
    parts += (f"// {duty}\n" for duty in _duties(description))
    for launch, (_, kernel) in zip(launches, stages, strict=True):
        parts.append(f"{_call_comment(launch)}{kernel.source(launch['name'])}")
    return description, "\n".join(parts)


def _launch(name: str, stage: Stage, kernel: KernelSource) -> dict[str, Any]:
    buffers = [*stage.reads, *stage.writes]
    words = (TYPE_WORDS.get(dtype, dtype.name) for dtype in kernel.types)
    return {
        "name": name,
        "grid": kernel.grid,
        "block": kernel.block,
        "shared_bytes": kernel.dynamic_shared_bytes,
        "arguments": dict(zip(buffers, kernel.sizes, strict=True)),
        "types": dict(zip(buffers, words, strict=True)),
    }


def _duties(description: dict[str, Any]) -> list[str]:
    """Returns what the caller must do before the first launch."""
    duties = []
    if description["weight_moves"]:
        duties.append(f"The weights must first go through the weight_moves in {MANIFEST}.")
    if images := description["channels_last"]:
        duties.append(f"These have their channels last, as NHWC: {', '.join(images)}.")
    for name in description["counters"]:
        duties.append(f"Zero `{name}` once. Launches that may overlap each need their own.")
    return duties


def _call_comment(launch: dict[str, Any]) -> str:
    name, size = launch["name"], launch["shared_bytes"]
    sizes = f"dim3{launch['grid']}, dim3{launch['block']}"
    buffers = ", ".join(f"{buffer}[{count}]" for buffer, count in launch["arguments"].items())
    if not size:
        return f"// {name}<<<{sizes}>>>({buffers})\n"
    return (
        f"// cudaFuncSetAttribute({name}, cudaFuncAttributeMaxDynamicSharedMemorySize, {size});\n"
        f"// {name}<<<{sizes}, {size}>>>({buffers})\n"
    )
