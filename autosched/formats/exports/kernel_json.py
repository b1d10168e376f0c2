"""Writes NNFusion's kernel JSON."""

import json
from collections.abc import Sequence
from pathlib import Path

from autosched.errors import InputError
from autosched.formats.exports.kernel_source import identifier
from autosched.formats.exports.nnfusion_db import Entry
from autosched.system.output import write_whole


def write_kernel_json(path: Path, entries: Sequence[Entry]) -> None:
    if path.is_file() and path.read_bytes().lstrip()[:1] not in (b"", b"["):
        raise InputError(
            f"{path} is not a kernel JSON file. It was left untouched: name another with -o"
        )
    listed = []
    for entry in entries:
        kernel = entry.kernel
        name = identifier(entry.operator.workload)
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
