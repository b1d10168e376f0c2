"""An export for NNFusion is used, and cannot make a model wrong."""

import json
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from onnx import TensorProto

from autosched.backends.cuda import launch_check
from autosched.backends.cuda.cubins import kernels_of
from autosched.backends.cuda.nnfusion import NNFUSION
from autosched.backends.registry import portable_spaces_for, spaces_for
from autosched.commands.inputs import read_export_input
from autosched.db.store import Store
from autosched.errors import AutoschedError, BuildError, InputError
from autosched.formats.exports.export import export
from autosched.formats.exports.nnfusion_ops import Operator
from autosched.formats.exports.settings import ExportSettings
from autosched.graph.onnx.file import load_model
from autosched.graph.onnx.products import find_products
from autosched.lookup.choose import Lookup
from autosched.measure.records import LibraryForm, Verdict
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.matmul import Dense
from autosched.workloads.post_ops import RELU
from autosched.workloads.uses import Product, Use
from tests.formats.logs import CONV, autotvm
from tests.formats.test_export import DOT, exported, judge, reassembled, rows_of
from tests.formats.test_import import imported
from tests.measure.test_cuda import TINY
from tests.models import Net
from tests.support import autosched, gpu, listed_kernels, write_list

SQUARE = Dense(1, 4, 16, 16)
PLAIN, FUSED = "Convolution", ["Fused_Convolution_Relu", "Fused_Convolution_Add_Relu"]
EXPORT = ["export", "--format", "nnfusion", "--device", "a100", "-o", "cache.db"]

# Each adds what follows CONV in a graph.
TAILS = {
    "nothing": lambda net, conv, x: conv,
    "relu": lambda net, conv, x: net.Relu(conv),
    "batch norm": lambda net, conv, x: net.Relu(net.batch_norm(conv, 16)),
    "bias": lambda net, conv, x: net.Relu(net.Add(conv, net.weights(16, 1, 1))),
    "input": lambda net, conv, x: net.Relu(net.Add(net.Identity(conv), x)),
    "sum": lambda net, conv, x: net.Relu(net.Sum(conv, x)),
    "constant": lambda net, conv, x: net.Relu(net.Add(conv, net.weights(1, 16, 12, 12))),
    "row": lambda net, conv, x: net.Relu(net.Add(conv, net.weights(12))),
    "second": lambda net, conv, x: net.Relu(net.Add(x, conv)),
    "residual": lambda net, conv, x: net.Relu(net.Add(x, net.batch_norm(conv, 16))),
    "two readers": lambda net, conv, x: net.Mul(net.Relu(conv), conv),
}


def conv_model(tail):
    net = Net()
    conv = net.Conv(net.input(1, 8, 12, 12), net.weights(16, 8, 3, 3), auto_pad="SAME_UPPER")
    return net.save(TAILS[tail](net, conv, net.input(1, 16, 12, 12)))


def product_model(*data, weights, **attributes):
    net = Net()
    operator = net.Gemm if attributes else net.MatMul
    return net.save(operator(net.input(*data), net.weights(*weights), **attributes))


def exported_for(connection, model, **options):
    given = read_export_input(model, {}, gpu(), nnfusion=True)
    counts = {kernel.workload: kernel.count for kernel in given.listed}
    settings = ExportSettings("nnfusion", Path("out"), **options)
    return export(Lookup(Store(connection), gpu()), counts, settings, given.graph)


@pytest.mark.parametrize(
    ("tail", "use"),
    [
        *[(tail, Use.PLAIN) for tail in ("nothing", "residual", "two readers")],
        ("relu", Use.RELU),
        *[(tail, Use.BIAS_RELU) for tail in ("batch norm", "bias")],
        *[(tail, Use.TENSOR_RELU) for tail in ("input", "sum", "constant", "row")],
        ("second", Use.SECOND_RELU),
    ],
)
def test_a_graph_is_read_as_nnfusion_reads_it(tail, use):
    assert find_products(load_model(conv_model(tail), {})) == {Product(CONV, use): 1}


@pytest.mark.parametrize(
    ("tail", "add_form", "warning"),
    [
        ("bias", "bias", None),
        ("bias", "tensor", None),
        ("input", "bias", "Export with --add-form tensor"),
        ("constant", "bias", "Export with --add-form tensor"),
        ("constant", "tensor", None),
        ("second", "bias", "NNFusion crashes"),
        ("second", "tensor", "NNFusion crashes"),
    ],
)
def test_add_relu_is_held_back_where_it_would_do_harm(connection, caplog, tail, add_form, warning):
    judge(connection, CONV)
    exported(connection, "nnfusion", add_form=add_form)  # This earlier export knows no graph.
    (kernel,) = exported_for(connection, conv_model(tail), add_form=add_form).kernels
    forms = [PLAIN, *FUSED[: 1 if warning else 2]]
    assert kernel.forms == forms and {row["optype"] for row in rows_of("out")} == set(forms)
    assert kernel.covered == 1
    assert warning in caplog.text if warning else not caplog.text


def test_a_line_that_adds_a_tensor_is_checked_with_no_graph(connection, caplog):
    judge(connection, CONV)
    judge(connection, replace(CONV, epilogue=Epilogue.of(False, True, RELU)))
    assert all(FUSED[1] not in k.forms for k in exported(connection, "nnfusion").kernels)
    assert "--add-form tensor" in caplog.text


def test_one_file_never_holds_both_forms(connection, caplog):
    for workload in (CONV, TINY):
        judge(connection, workload)
    exported(connection, "nnfusion")
    exported_for(connection, conv_model("input"), add_form="tensor")
    adding = [row for row in rows_of("out") if row["optype"] == FUSED[1]]
    assert len(adding) == 2 and all("e+add_relu" in row["key"] for row in adding)
    assert "withdrew 2 rows" in caplog.text


@pytest.mark.parametrize(
    ("sizes", "on_main", "on_osdi20"),
    [
        ((4, 16, 16), True, True),
        ((16, 16, 4), True, True),
        ((16, 4, 16), False, False),
        ((4, 22, 2), False, True),
    ],
)
def test_which_dots_a_transposed_product_would_get(sizes, on_main, on_osdi20):
    dot = Operator("Dot", Dense(1, *sizes))
    assert [dot.stands_for_transposed(b) for b in ("main", "osdi20")] == [on_main, on_osdi20]


@pytest.mark.parametrize("format", ["nnfusion", "nnfusion-osdi20", "nnfusion-json"])
def test_such_a_dot_needs_the_users_word(connection, format):
    judge(connection, SQUARE)
    assert exported(connection, format, assume_untransposed=True).entries == 1
    result = exported(connection, format)
    assert result.entries == 0 and "--assume-untransposed" in result.hints[0]
    assert not (json.loads(Path("out").read_text()) if "json" in format else rows_of("out"))


@pytest.mark.parametrize(
    ("workload", "data", "weights", "attributes", "covered"),
    [
        (SQUARE, (4, 16), (16, 16), {}, 1),
        (SQUARE, (4, 16), (16, 16), {"transB": 1}, 0),
        (DOT, (4, 64), (64, 24), {"transB": 0}, 1),
        (DOT, (4, 64), (24, 64), {"transB": 1}, 0),
        (DOT, (64, 4), (64, 24), {"transA": 1}, 0),
    ],
)
def test_only_a_plain_product_is_covered(connection, workload, data, weights, attributes, covered):
    judge(connection, workload)
    model = product_model(*data, weights=weights, **attributes)
    result = exported_for(connection, model, assume_untransposed=True)
    assert (result.entries, result.kernels[0].covered) == (covered, covered)


def test_the_db_remembers_the_model_that_its_kernels_came_from():
    net = Net()
    conv = net.Conv(net.input("batch", 8, 12, 12), net.weights(16, 8, 3, 3), pads=[1] * 4)
    rows = net.Reshape(net.Relu(net.Add(net.input("batch", 16, 12, 12), conv)), [2, 8, 144])
    model = net.save(net.MatMul(rows, net.weights(144, 10)))
    assert autosched("suggest", model, "--device", "a100", "--shape", "batch=1").returncode == 0
    model.unlink()
    assert autosched("import", "kernels.db", "--db", "moved.db").returncode == 0
    done = autosched(*EXPORT, "--include-predicted", "--db", "moved.db")
    assert "NNFusion crashes if it fuses the model's Relu(x + Conv)" in done.stderr
    assert "would not look it up" in done.stdout and "(1 of 2 layers)" in done.stdout
    assert "nnfusion model.onnx -f onnx -p batch:1 " in done.stdout
    assert {row["optype"] for row in rows_of("cache.db")} == {PLAIN, FUSED[0]}


def test_kernels_that_osdi20_cannot_tell_apart_are_not_counted(connection):
    for image in ((11, 1), (1, 11)):
        judge(connection, Conv2d(1, 8, image, 16, (1, 1)))
    assert [k.covered for k in exported(connection, "nnfusion-osdi20").kernels] == [0, 0]
    assert [k.covered for k in exported(connection, "nnfusion", "main").kernels] == [1, 1]


def test_the_printed_command_is_whole_and_keeps_users_text(connection):
    machine = replace(gpu(), device=replace(gpu().device, name="A100 $(touch x) '"))
    judge(connection, CONV, machine=machine)
    result = exported(connection, "nnfusion", "my cache.db", machine)
    generate, build = result.commands
    assert shlex.split(generate) == [
        *["nnfusion", "model.onnx", "-f", "onnx"],
        f"-fkernel_cache_path={Path.cwd() / 'my cache.db'}",
        "-fconst_folding_backend=CPU",
        f"-fproduct_name={machine.device.name}",
        "-fpattern_substitution=true",
        "-fbiasadd_fix=true",
    ]
    assert generate.endswith(result.flags)
    assert "-DCUDA_ARCH='-gencode arch=compute_80,code=sm_80'" in build
    assert all(words in " ".join(result.notes) for words in ("--add-form tensor", "Relu(x + Conv)"))
    tensor = exported(connection, "nnfusion", "other.db", machine, add_form="tensor")
    assert "--add-form bias" in " ".join(tensor.notes)


def test_osdi20_gets_the_file_at_its_one_path_and_its_project_edited(connection):
    judge(connection, CONV)
    result = exported(connection, "nnfusion-osdi20")
    copy, generate, build = result.commands
    assert shlex.split(copy)[-1].endswith("/.cache/nnfusion/kernel_cache.db")
    assert "kernel_cache_path" not in generate and "block fusion" in result.notes[-1]
    (lists := Path("nnfusion_rt/cuda_codegen/CMakeLists.txt")).parent.mkdir(parents=True)
    lists.write_text('set(FLAGS "-gencode arch=compute_60,code=sm_60 -O2")')
    subprocess.run(["bash", "-c", f"cmake() {{ :; }}; make() {{ :; }}; {build}"], check=True)
    assert lists.read_text() == 'set(FLAGS "-gencode arch=compute_80,code=sm_80 -O2")'
    assert "use --format nnfusion" in " ".join(exported(connection, "nnfusion-json", "json").notes)


def test_an_export_of_nothing_names_the_flag_that_would_help(connection):
    assert autosched("suggest", write_list(CONV), "--device", "a100").returncode == 0
    done = autosched(*EXPORT)
    assert "--include-predicted" in done.stderr and "--include-unverified" not in done.stderr
    assert "NNFusion with" not in done.stdout and "-f" not in done.stdout
    judge(connection, CONV, library_ms=None)
    assert "--include-unverified" in autosched(*EXPORT).stderr
    judge(connection, CONV, library_ms=0.001)
    done = autosched(*EXPORT, "--json")
    assert "tune --target cuda --nnfusion" in done.stderr
    assert not json.loads(done.stdout)["flags"]


def test_a_row_keeps_the_signature_that_was_timed(connection):
    judge(connection, DOT)
    exported(connection, "nnfusion")
    assert reassembled(rows_of("out")[0])[0].count("float* __restrict__") == 3


@pytest.mark.parametrize(
    ("faster_form", "standings"),
    [
        ({"precision": "TF32"}, ["slower", "slower"]),
        ({"layout": "channels-last"}, ["beats", "slower"]),
        ({"precision": "TF32", "is_default_precision": False}, ["beats", "beats"]),
    ],
)
def test_a_kernel_must_beat_the_call_that_it_replaces(connection, faster_form, standings):
    forms = LibraryForm("Fake", ms=0.03), LibraryForm("Fake", ms=0.01, **faster_form)
    (schedule,) = portable_spaces_for(CONV, gpu())[0].starting_points
    library_ms = min(form.ms for form in forms if form.precision == "FP32")
    verdict = Verdict(schedule, 0.02, 0.02, "Fake", library_ms, {}, {}, schedule, 0.02, forms)
    store = Store(connection)
    store.add_verdict(store.add_kernel(gpu(), CONV.line), None, verdict, 1)
    found = [exported(connection, f, f).kernels[0].standing for f in ("nnfusion", "cuda")]
    assert [standing.split()[0] for standing in found] == standings


@pytest.mark.parametrize("workload", [Conv2d(1, 256, (14, 14), 256, (3, 3), padding=(1,) * 4), DOT])
def test_every_schedule_of_the_portable_space_is_one_that_nnfusion_takes(workload):
    (space,), whole = portable_spaces_for(workload, gpu()), spaces_for(workload, gpu())[0]
    rng, (start,) = np.random.default_rng(0), space.starting_points
    points = [
        *space.sample(rng, 40),
        *space.mutate(rng, space.points([whole.default]), 40),
        *space.neighbours(start),
    ]
    schedules = [start, space.refit(whole.default.knobs), *map(space.schedule, points)]
    assert len(schedules) > 60 and space.default == whole.default
    assert all(NNFUSION.admits(schedule) and schedule in whole for schedule in schedules)
    (kernel,) = kernels_of(space.program(start))
    assert workload is DOT or np.prod(kernel.grid) >= gpu().device.sms


def test_a_tune_for_nnfusion_spends_its_trials_there(fake_gpu, no_tracker, connection):
    fused = replace(TINY, epilogue=Epilogue.of(True, True, RELU))
    tune = ["tune", "list.txt", "--target", "cuda", "--json", "--trials"]
    write_list(TINY)
    (before,) = listed_kernels(autosched(*tune, 5, "--prior", "none"))
    write_list(TINY, fused, replace(TINY, groups=2))
    done = autosched(*tune, 5, "--nnfusion")
    (after,) = listed_kernels(done)
    assert "left out what NNFusion cannot take" in done.stderr and after["count"] == 2
    schedules = [trial.schedule for trial in Store(connection).trials(1).values()]
    assert all(NNFUSION.admits(schedule) for schedule in schedules[5:])
    assert sum(NNFUSION.admits(schedule) for schedule in schedules) == 5 < len(schedules)
    assert after["best_ms"] <= 1.01 * before["best_ms"]
    assert Store(connection).verdict(1)[1] == len(schedules)
    refused = autosched("tune", "list.txt", "--nnfusion")
    assert refused.returncode == 2 and "--target cuda" in refused.stderr


def test_suggest_and_batch_serve_nnfusion_too(fake_gpu):
    deep = Conv2d(1, 2048, (7, 7), 512, (1, 1))
    suggest = ["suggest", write_list(deep), "--device", "a100"]
    (kernel,) = listed_kernels(autosched(*suggest, "--json"))
    assert [kernel[key]["knobs"]["portable"] for key in ("schedule", "portable")] == [0, 1]
    assert "for NNFusion" in autosched(*suggest).stdout
    (aimed,) = listed_kernels(autosched(*suggest, "--nnfusion", "--json"))
    assert aimed["schedule"] == kernel["portable"]
    batch = ["batch", conv_model("bias"), "--device", "a100", "-o", "one", "--trials", 6]
    assert autosched(*batch, "--nnfusion").returncode == 0
    (written,) = json.loads(Path("one/batch.json").read_text())["kernels"]
    assert written["workload"] == CONV.line
    assert [schedule["knobs"]["portable"] for schedule in written["schedules"]] == [1] * 6


def test_a_layer_of_unknown_sizes_could_be_any(connection):
    net = Net()
    data = net.Reshape(net.input(1152), net.input(4, dtype=TensorProto.INT64))
    hidden = net.Relu(net.Add(net.Conv(data, net.weights(16, 8, 1, 1)), net.input(1, 16, 12, 12)))
    known = net.Conv(net.input(1, 8, 12, 12), net.weights(16, 8, 3, 3), pads=[1] * 4)
    judge(connection, CONV)
    assert exported_for(connection, net.save(hidden, known)).kernels[0].forms == [PLAIN, FUSED[0]]


def test_an_invalid_model_is_named(connection):
    net = Net()
    model = net.save(net.Conv(net.input(1, 8, 12), net.weights(16, 8, 3, 3)))
    with pytest.raises(InputError, match=r"model\.onnx: one of its products is invalid"):
        exported_for(connection, model)


def test_a_large_block_is_exported_only_with_its_registers_counted(connection, monkeypatch, caplog):
    splits = {"tile_f": [-1, 1, 8, 1], "tile_y": [-1, 1, 6, 1], "tile_x": [-1, 1, 12, 1]}
    imported(connection, autotvm(splits=splits))

    def entries():
        return exported(
            connection, "nnfusion", machine=gpu("v100"), include_unverified=True
        ).entries

    assert entries() == 3
    monkeypatch.setattr(launch_check, "compile_cubin", Mock(side_effect=BuildError("no count")))
    assert entries() == 0 and not caplog.text
    monkeypatch.setattr(
        launch_check, "expect_buildable", Mock(side_effect=AutoschedError("no NVRTC"))
    )
    assert entries() == 3 and "could not be checked: no NVRTC" in caplog.text


def test_a_user_with_no_password_entry_can_export(connection, monkeypatch):
    monkeypatch.setattr("pwd.getpwuid", Mock(side_effect=KeyError))
    monkeypatch.setenv("HOME", "/somewhere")
    judge(connection, CONV)
    assert "/somewhere/.cache/nnfusion" in exported(connection, "nnfusion-osdi20").commands[0]
