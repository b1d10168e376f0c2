import json
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from autosched.backends.cuda.nnfusion import NNFUSION
from autosched.backends.cuda.nvrtc import compile_cubin
from autosched.backends.registry import spaces_for
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.errors import InputError
from autosched.formats.exports.export import export
from autosched.formats.exports.nnfusion_ops import Operator, operators_of
from autosched.formats.exports.selection import Selector, Standing
from autosched.formats.exports.settings import ExportSettings
from autosched.lookup.choose import Lookup
from autosched.measure.records import Verdict
from autosched.measure.reference import ReferenceData
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.matmul import Dense
from autosched.workloads.post_ops import RELU
from tests.emulator import Emulated
from tests.formats.logs import CONV
from tests.support import POINTWISE, SMALL, autosched, gpu, shared

DOT = Dense(1, 4, 64, 24)
DEPTHWISE = Conv2d(1, 8, (9, 9), 8, (3, 3), groups=8)
BRANCHES = {"nnfusion": "main", "nnfusion-osdi20": "osdi20"}


def judge(connection, workload, portable_ms=0.02, library_ms=0.03, machine=None):
    machine, store = machine or gpu(), Store(connection)
    space = spaces_for(workload, machine)[0]
    portable = NNFUSION.nearest(space, space.default)
    verdict = Verdict(
        space.default, 0.01, 0.01, "Fake library", library_ms, {}, {}, portable, portable_ms
    )
    kernel = store.add_kernel(machine, workload.line)
    store.add_verdict(kernel, None, verdict, 1)


def exported(connection, format, output="out", machine=None, **options):
    lookup = Lookup(Store(connection), machine or gpu())
    return export(lookup, lookup.counts(), ExportSettings(format, Path(output), **options))


def rows_of(path):
    with closing(sqlite3.connect(path)) as db:
        db.row_factory = sqlite3.Row
        return [
            {name.lower(): value for name, value in dict(row).items()}
            for row in db.execute("SELECT * FROM KernelCache")
        ]


def reassembled(row):
    """Returns a kernel's text, grid, block and barriers, as NNFusion puts them together."""
    function = json.loads(row["function"])
    names = (
        "function_signature",
        "block_function_body",
        "grid_dim",
        "block_dim",
        "num_syncthreads",
    )
    if "key" not in row:
        names = ("function_sig", "function_body", "gridDim", "blockDim", "num_sync")
    signature, body, *launch = (function[name] for name in names)
    memory = zip(
        *(function["shared_memory"][part] for part in ("dtype", "symbol", "size")), strict=True
    )
    arrays = "".join(f"__shared__ {dtype} {symbol}[{size}];\n" for dtype, symbol, size in memory)
    assert "__shared__" not in body
    return f"{signature.replace('void (', 'void kernel(')} {{\n{arrays}{body}}}", *launch


def check_row(row, workload, optimize=False):
    source, grid, block, barriers = reassembled(row)
    reference = ReferenceData(workload)
    order = [name for name in ("data", "weights", "bias", "residual") if name in reference.tensors]
    output = np.full(workload.output_shape, np.nan, np.float32)
    tensors = [*(reference.tensors[name] for name in order), output]
    buffers, passed = Emulated(source, optimize).run(grid, block, tensors)
    assert passed == barriers
    assert reference.mismatch(buffers[-1].reshape(workload.output_shape)) is None
    assert compile_cubin(source, "sm_70").registers * np.prod(block) <= 65536
    if nvcc := shutil.which("nvcc"):
        Path("kernel.cu").write_text(source)
        subprocess.run([nvcc, "-cubin", "-arch=sm_80", "kernel.cu"], check=True)


def test_identifiers_of_our_own():
    fused = operators_of(CONV, adds_bias=True)[1]
    assert fused.identifier("main") == (
        "Convolution1,8,12,12;16,8,3,3;1,16,12,12floatfloatfloatStrides{1, 1}Strides{1, 1}"
        "CoordinateDiff{1, 1}Relu1,16,12,12;1,16,12,12floatfloat"
    )
    assert Operator("Dot", DOT).identifier("osdi20") == "Dot4646424424floatfloatfloat"
    assert not operators_of(replace(CONV, padding=(0, 0, 1, 1)), adds_bias=True)


def test_all_of_nnfusions_identifiers_match():
    rows = list(
        map(json.loads, shared("notes", "nnfusion-identifiers.jsonl").read_text().splitlines())
    )
    for row in rows:
        given = row["parameters"]
        if row["op_type"] == "Dot":
            workload = Dense(1, *given["arg0_shape"], given["arg1_shape"][1])
        else:
            data, weights, _, stride, dilation, padding = map(tuple, given.values())
            workload = Conv2d(
                *data[:2], data[2:], weights[0], weights[2:], stride, dilation, padding * 2
            )
        (operator,) = (
            o for o in operators_of(workload, adds_bias=True) if o.op_type == row["op_type"]
        )
        assert (operator.identifier("main"), operator.identifier("osdi20")) == (
            row["main"],
            row["osdi20"],
        )
        # An identifier says nothing of transposition, so only the plain product is exported.
        assert operator.parameters == given or given["transpose_B"]
    assert len(rows) == 317


@pytest.mark.parametrize(
    ("format", "add_form"), [("nnfusion", "bias"), ("nnfusion-osdi20", "tensor")]
)
def test_each_row_is_a_right_kernel(connection, format, add_form):
    for workload in (SMALL, DOT):
        judge(connection, workload)
    result = exported(connection, format, add_form=add_form)
    forms = [o for w in (SMALL, DOT) for o in operators_of(w, adds_bias=add_form == "bias")]
    workloads = {form.identifier(BRANCHES[format]): form.workload for form in forms}
    rows = rows_of("out")
    selected = [row for row in rows if row.get("devicetype") != "CUDA"]
    assert [row["identifier"] for row in selected] == list(workloads)
    assert len(rows) - len(selected) == (2 if format == "nnfusion" else 0)
    for row in selected:
        check_row(row, workloads[row["identifier"]])
        profile = row.get("profile") or json.loads(row["miscs"])["external_profile"]["time"]
        assert profile == "NVIDIA A100-SXM4-40GB:20.000;"
    assert f"-fbiasadd_fix={str(add_form == 'bias').lower()}" in result.flags


def test_only_winners_are_exported(connection):
    fused = replace(CONV, epilogue=Epilogue.of(True, False, RELU))
    judge(connection, SMALL)
    judge(connection, POINTWISE, portable_ms=0.04)  # Only its best of any kind beats the library.
    judge(connection, DOT, library_ms=None)
    judge(connection, DEPTHWISE)
    judge(connection, fused)

    def forms(format, **options):
        return [
            len(kernel.forms) for kernel in exported(connection, format, format, **options).kernels
        ]

    assert forms("nnfusion") == [3, 0, 0, 0, 1]
    assert forms("nnfusion-json", include_unverified=True) == [3, 0, 1, 0, 3]
    assert forms("cuda") == [1, 1, 0, 1, 1]


@pytest.mark.parametrize("format", BRANCHES)
def test_merging_keeps_other_rows_and_withdraws_a_new_loser(connection, format):
    judge(connection, SMALL)
    exported(connection, format)
    with closing(sqlite3.connect("out")) as db, db:
        db.execute("UPDATE KernelCache SET identifier = 'theirs', function = '{}' WHERE rowid = 1")
        if format == "nnfusion":
            db.execute("UPDATE KernelCache SET Key = 'theirs' WHERE rowid = 1")
    before = len(rows_of("out"))
    for _ in range(2):
        exported(connection, format)
        assert len(rows_of("out")) == before + 1
    judge(connection, SMALL, library_ms=0.001)
    exported(connection, format)
    assert [row["identifier"] for row in rows_of("out")] == ["theirs"]


@pytest.mark.parametrize("library_ms", [0.001, 0.03])
def test_a_busy_verdict_shows_neither_a_win_nor_a_loss(connection, library_ms):
    judge(connection, DOT, library_ms=library_ms)
    connection.query("UPDATE verdicts SET busy = 1")
    selector = Selector(Lookup(Store(connection), gpu()), NNFUSION)
    assert selector.select(DOT).standing is Standing.UNVERIFIED


def test_another_schema_is_refused_and_left_alone(connection):
    judge(connection, SMALL)
    exported(connection, "nnfusion")
    Path("notes").write_text("not a database, and long enough to have a header" * 9)
    for format, path, words in [
        ("nnfusion-osdi20", "out", "main branch"),
        ("nnfusion", "kernels.db", "not an NNFusion"),
        ("nnfusion", "notes", "not a sound SQLite"),
        ("nnfusion-json", "kernels.db", "not a kernel JSON"),
        ("cuda", "out", "writes a folder"),
    ]:
        before = Path(path).read_bytes()
        with pytest.raises(InputError, match=words):
            exported(connection, format, path)
        assert Path(path).read_bytes() == before


def test_kernel_json_is_what_nnfusions_parser_takes(connection):
    judge(connection, SMALL)
    exported(connection, "nnfusion-json")
    code = json.loads(Path("out").read_text())[2]["code"]
    assert re.findall(r"__restrict__ (\w+)", code) == ["input0", "input1", "output0", "input2"]
    assert not re.search(r"__launch_bounds__|align|\buint\b", code)
    assert code.count("__global__") == 1 and code.splitlines()[1].lstrip().startswith("__shared__")


def test_cuda_files_compile_and_a_devices_name_stays_text(connection):
    machine = replace(gpu(), device=replace(gpu().device, name='"A100" */ <b>\'x\\'))
    judge(connection, Dense(1, 1, 2048, 100), machine=machine)
    exported(connection, "cuda", machine=machine)
    manifest = json.loads(Path("out/kernels.json").read_text())
    (kernel,) = manifest["kernels"]
    assert manifest["device"] == machine.device.name and len(kernel["launches"]) == 2
    image = compile_cubin(Path("out", kernel["file"]).read_text(), "sm_80").image
    assert all(launch["name"].encode() in image for launch in kernel["launches"])


def test_alexnet_from_its_log_to_nnfusion():
    log = shared("corpus", "rammer", "v100", "autotvm", "alexnet_nchw_tuned_conv2d.1000.log.gz")
    assert autosched("import", log, "--device", "v100").returncode == 0
    command = ["export", "--format", "nnfusion-osdi20", "--device", "v100", "-o", "cache.db"]
    assert "no kernel was exported" in autosched(*command).stderr
    done = autosched(*command, "--include-unverified")
    assert (
        "5 of 5 kernels" in done.stdout and "-fproduct_name='Tesla V100-PCIE-16GB'" in done.stdout
    )
    with closing(Connection(Path("kernels.db"), create=False)) as connection:
        listed = Lookup(Store(connection), gpu("v100")).records
    forms = {
        o.identifier("osdi20"): o.workload for w in listed for o in operators_of(w, adds_bias=True)
    }
    rows = rows_of("cache.db")
    assert len(rows) == 15
    for row in rows:
        check_row(row, forms[row["identifier"]], optimize=True)
