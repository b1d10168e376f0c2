"""Writes the two exports that are text: NNFusion's kernel JSON, and plain CUDA files."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from autosched.errors import InputError
from autosched.formats.exports.kernel_source import sources_of
from autosched.formats.exports.nnfusion_db import Entry
from autosched.formats.exports.selection import Selected
from autosched.system.output import write_whole
from autosched.workloads.base import Workload

MANIFEST = "kernels.json"
_LONGEST_STEM = 60
_OUR_FILE = re.compile(r"[a-z0-9_]+_[0-9a-f]{8}\.cu")


def write_kernel_json(path: Path, entries: Sequence[Entry]) -> None:
    if path.is_file() and path.read_bytes().lstrip()[:1] not in (b"", b"["):
        raise InputError(
            f"{path} is not a kernel JSON file. It was left untouched: name another with -o"
        )
    listed = []
    for entry in entries:
        kernel = entry.kernel
        name = _identifier(entry.operator.workload)
        # NNFusion's parser names the parameters by their place, with the output third.
        order = ["input0", "input1", "output0", *kernel.parameters[2:-1]]
        listed.append(
            {
                "tvm_func_name": name,
                "op_type": entry.operator.op_type,
                "parameters": entry.operator.parameters,
                "code": kernel.source(name, order),
                "gridDim": kernel.grid,
                "blockDim": kernel.block,
            }
        )
    write_whole(path, json.dumps(listed, indent=2))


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
    stem = _identifier(workload)
    launches = []
    time = f"{selected.time_ms:.4f} ms ({selected.origin})" if selected.time_ms else "none"
    parts = [f"// {workload.line}\n// Time: {time}; {selected.standing}.\n"]
    for stage, kernel in zip(program.stages, sources_of(program), strict=True):
        name = f"{stem}_{stage.name}"
        buffers = [*stage.reads, *stage.writes]
        sized = ", ".join(
            f"{buffer}[{size}]" for buffer, size in zip(buffers, kernel.sizes, strict=True)
        )
        parts.append(
            f"// {name}<<<dim3{kernel.grid}, dim3{kernel.block}>>>({sized})\n{kernel.source(name)}"
        )
        launches.append(
            {
                "name": name,
                "grid": kernel.grid,
                "block": kernel.block,
                "arguments": dict(zip(buffers, kernel.sizes, strict=True)),
            }
        )
    weights = workload.constants.get("weights")
    description = {
        "workload": workload.line,
        "file": f"{stem}.cu",
        "launches": launches,
        "weight_moves": program.packings["weights"].steps(weights.shape) if weights else [],
        "schedule": selected.schedule.as_dict(),
        "origin": selected.origin,
        "time_ms": selected.time_ms,
        "library_ms": selected.library_ms,
    }
    if description["weight_moves"]:
        parts.insert(1, f"// The weights must first go through the weight_moves in {MANIFEST}.\n")
    return description, "\n".join(parts)


def _identifier(workload: Workload) -> str:
    words = dict.fromkeys([workload.op, *re.findall(r"[a-z0-9]+", workload.label.lower())])
    stem = "_".join(words)[:_LONGEST_STEM]
    digest = hashlib.sha256(workload.line.encode()).hexdigest()
    return f"{stem}_{digest[:8]}"
