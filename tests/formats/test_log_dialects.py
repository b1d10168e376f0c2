"""Reads logs of other ages, layouts, cards and authors than the usual ones."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autosched.backends.cuda.cubins import kernels_of
from autosched.backends.registry import spaces_for
from autosched.errors import InputError
from autosched.formats.logs.cards import card_of
from autosched.formats.logs.custom_tasks import parse_custom_task
from autosched.formats.logs.files import find_logs, read_rows
from autosched.formats.logs.readers import read_record, read_timed
from autosched.formats.logs.record import SkippedError
from autosched.measure.reference import ReferenceData
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.post_ops import RELU
from tests.emulator import run_program
from tests.formats.logs import CONV, TILES, ansor, autotvm, metaschedule, tensor
from tests.formats.test_import import FUSED, imported
from tests.support import autosched, gpu, shared

HASH = "0123456789abcdef" * 2
BIASED = replace(CONV, epilogue=Epilogue.of(bias=True))
DEPTHWISE = Conv2d(1, 16, (12, 12), 16, (3, 3), padding=(1, 1, 1, 1), groups=16)
NCHW = [tensor(1, 8, 12, 12), tensor(16, 8, 3, 3)]
NHWC = [[1, 12, 12, 8], [3, 3, 8, 16], [1, 1, 1, 16], [1, 12, 12, 16]]
NHWC_TILES = [TILES[n] for n in (0, 2, 3, 1, 5, 6, 4)]
NHWC_KNOBS = {"tile_n": 8, "num_thread_n": 4, "vthread_n": 2, "step": 16}
NHWC_KNOBS |= {"tile_c": 2, "num_thread_c": 8, "vthread_c": 2}
DENSE_TILES = [(4, [1, 2, 1, 1]), (10, [1, 5, 1, 2]), (6, [1, 3])]
GEMM_TILES = [(16, [2, 2, 1, 2]), (144, [1, 12, 2, 1]), (72, [2, 9])]
COCKTAILER = [
    "fused_conv_expr_S1D1P1=conv2d(N,F,OH,OW,C,KH,KW,padding=1)",
    "*_relu_expr_S1D1P1=conv2d(N,F,OH,OW,C,KH,KW,padding=1)+bias+relu",
    "*_relu_expr_S2D1P1=conv2d(N,F,OH,OW,C,KH,KW,stride=2,padding=1)+bias+relu",
    "batch_matmul_4d_4d_expr=matmul(B,B,M,N,K)",
    "batch_matmul_bcast_a_expr=matmul(B,M,N,K)",
]


def with_steps(line, *steps):
    row = json.loads(line)
    row["i"][1][1] += steps
    return json.dumps(row)


def on_card(target, seconds=1e-5):
    return autotvm(seconds=seconds).replace("cuda -model=unknown", target)


def checked(line, *tasks):
    """Reads a record, and fails unless its kernel is right."""
    record = read_record(json.loads(line), tuple(map(parse_custom_task, tasks)))
    reference = ReferenceData(record.task.workload)
    program = spaces_for(reference.workload, gpu("v100"))[0].program(record.schedule)
    assert reference.mismatch(run_program(program, reference.workload, reference.tensors)) is None
    return record.task, kernels_of(program)[0].threads


TUTORIAL = ansor(["conv2d_layer", 1, 12, 12, 16, 8, 3, 3, [1, 1], [1, 1]])
DIALECTS = {
    "no dilation": (
        autotvm("topi_nn_conv2d", [*NCHW, [1, 1], [1, 1], "NCHW", "float32"], version=0.1),
        CONV,
        "",
    ),
    "depthwise with no dilation": (
        autotvm(
            "topi_nn_depthwise_conv2d_nchw",
            [tensor(1, 16, 12, 12), tensor(16, 1, 3, 3), [1, 1], [1, 1], "float32"],
            version=0.1,
        ),
        DEPTHWISE,
        "",
    ),
    "AutoTVM's tutorial": (
        autotvm("tutorial/conv2d_no_batching", [1, 12, 12, 16, 8, 3, 3, [1, 1], [1, 1]]),
        CONV,
        "",
    ),
    "Ansor's tutorial": (TUTORIAL, CONV, ""),
    "and its epilogue": (with_steps(TUTORIAL, ["FSP", 6, 0, 0, 3]), FUSED, ""),
    "flat": (
        ansor([HASH, 1, 8, 12, 12, 16, 8, 3, 3, 1, 16, 1, 1, 1, 16, 12, 12]),
        BIASED,
        "its activation is not in the log",
    ),
    "NHWC": (ansor([HASH, *NHWC], NHWC_TILES), BIASED, "tuned in NHWC"),
    "flat NHWC with a short bias and a residual": (
        ansor([HASH, *NHWC[0], *NHWC[1], 16, *NHWC[3], *NHWC[3]], NHWC_TILES),
        replace(CONV, epilogue=Epilogue.of(True, True)),
        "tuned in NHWC",
    ),
    "depthwise NHWC": (
        ansor([HASH, NHWC[3], [3, 3, 16, 1], NHWC[3]], NHWC_TILES[:-1]),
        DEPTHWISE,
        "tuned in NHWC",
    ),
    "MetaSchedule's NHWC": (
        metaschedule(("PadInput", "conv2d_nhwc", "T_add", "T_relu"), NHWC_TILES, NHWC),
        FUSED,
        "tuned in NHWC",
    ),
    "OpenCL": (on_card("opencl -model=gfx906"), CONV, "built for opencl"),
}


@pytest.mark.parametrize(("line", "workload", "lossy"), DIALECTS.values(), ids=DIALECTS)
def test_a_dialect_gives_its_workload_and_keeps_its_threads(line, workload, lossy):
    task, threads = checked(line)
    assert (task.workload, task.lossy, threads) == (workload, lossy, 24)


def test_autotvms_nhwc_template_is_cut_down_to_the_batch():
    arguments = [tensor(*NHWC[0]), tensor(*NHWC[1]), [1, 1], [1, 1, 1, 1], [1, 1], "float32"]
    task, threads = checked(autotvm("conv2d_nhwc.gpu", arguments, NHWC_KNOBS, unroll=None))
    assert (task.workload, task.lossy, threads) == (CONV, "tuned in NHWC", 8)


def test_a_flat_key_of_a_dense_layer():
    task, _ = checked(ansor([HASH, 4, 6, 10, 6, 1, 10, 4, 10], DENSE_TILES))
    assert task.workload == Dense(1, 4, 6, 10, Epilogue.of(bias=True))


@pytest.mark.parametrize(
    ("line", "explanation", "workload", "threads"),
    [
        (
            ansor(["get_expr", "fused_1", [1, 16, 12, 12, 8, 3, 3]], GEMM_TILES),
            "fused_* = conv2d(N, F, OH, OW, C, KH, KW, padding=1) + bias + relu",
            FUSED,
            24,
        ),
        (
            ansor(["strided", [1, 16, 12, 12, 8, 3, 3], [2, 2], "float32"]),
            "strided=conv2d(N,F,OH,OW,C,KH,KW,stride,stride,padding=1)",
            replace(CONV, image=(24, 24), stride=(2, 2)),
            24,
        ),
        (
            ansor(["bmm", 2, 3, 4, 10, 6], [(2, [1, 2, 1, 1]), (3, [1, 1, 1, 3]), *DENSE_TILES]),
            "bmm=matmul(B,B,M,N,K)",
            BatchMatmul(6, 4, 6, 10),
            20,
        ),
        (ansor([HASH], DENSE_TILES), f"{HASH}=dense(M=4,K=6,N=10)", Dense(1, 4, 6, 10), 10),
        (
            autotvm("mine", [*NCHW, "SAME"]),
            "mine=conv2d(N,C,H,W,F,_,KH,KW,padding)+relu",
            replace(CONV, epilogue=Epilogue.of(activation=RELU)),
            24,
        ),
    ],
    ids=range(5),
)
def test_a_custom_task_is_read_once_it_is_explained(line, explanation, workload, threads):
    with pytest.raises(SkippedError, match="unknown task"):
        read_record(json.loads(line))
    task, found = checked(line, "other=dense(M,K,N)", explanation)
    assert (task.workload, found) == (workload, threads)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (ansor(["mine", 4, 6, 10, 1], DENSE_TILES), "--task names 3 values, and 'mine' has 4"),
        (ansor(["mine", 4, 10, 6], DENSE_TILES), "loops do not fit its task's shapes"),
        (ansor(["mine", 4, 0, 6], DENSE_TILES), "--task gives no kernel"),
        (ansor(["mine", 4, 6, 10, "float16"], DENSE_TILES), "not float32"),
        (ansor(["get_expr", "theirs", [4]]), "unknown task 'theirs'"),
        (ansor(tiles=[]), "not a tiled schedule"),
        (ansor([HASH, *NHWC], [TILES[1]] * 5), "another operator"),
        (ansor([HASH, *NHWC], [(6, [1] * 4)] * 2 + DENSE_TILES), "Winograd"),
        (autotvm("conv2d_nhwc_tensorcore.cuda"), "tensor cores"),
        (autotvm(arguments=[*NCHW, 1, 1, 1, "HWCN", "float32"]), "a layout other than"),
        (autotvm(splits={"tile_x": [-1, 1, 4, 1]}), "not those of a known template"),
        (on_card("llvm -device=arm_cpu"), "not for a GPU"),
    ],
    ids=range(12),
)
def test_a_skipped_record_gets_its_true_reason(line, reason):
    with pytest.raises(SkippedError, match=reason):
        read_record(json.loads(line), (parse_custom_task("mine=dense(M,K,N)"),))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("conv2d(N)", "write NAME=OPERATOR"),
        ("a=pool(N)", "one of conv2d"),
        ("a=dense(M,K,Q)", "and not 'Q'"),
        ("a=dense(M,K,N=x)", "N must be a whole number"),
        ("a=conv2d(N,C,W,F,KH,KW)", "also needs H or OH"),
    ],
)
def test_a_bad_explanation_names_its_fault(text, problem):
    with pytest.raises(InputError, match=problem):
        parse_custom_task(text)


@given(
    st.sampled_from(["conv2d", "depthwise", "dense", "matmul"]),
    st.permutations(["N", "C", "OH", "W", "F", "KH", "KW", "M", "K", "B", "stride", "padding"]),
    st.lists(st.sampled_from([0, -1, 1, 3, 12, 10**30, "SAME"]), min_size=12, max_size=12),
)
def test_any_explanation_is_refused_or_skips_or_reads(operator, names, values):
    takes = {"conv2d": "MKB", "depthwise": "MKBF"}
    names = [
        name
        for name in names
        if (name not in takes[operator] if operator in takes else name in "MKN")
        or (name, operator) == ("B", "matmul")
    ]
    custom = (parse_custom_task(f"mine={operator}({','.join(names)})"),)
    try:
        record = read_record(json.loads(ansor(["mine", *values[: len(names)]])), custom)
    except SkippedError as skipped:
        assert "malformed" not in str(skipped)
    else:
        assert record.task.workload.output_shape == CONV.output_shape


@pytest.mark.parametrize(
    ("target", "alias", "matches"),
    [
        ("cuda -model=unknown", "v100", True),
        ("cuda -model=Tesla_V100", "v100", True),
        ("cuda -model='Tesla V100' -arch=sm_60", "v100", True),
        ("cuda -model=a100", "v100", False),
        ("cuda -model=a10", "a100", False),
        ("cuda -model=a10g", "a10", False),
        ("cuda -model=3080ti -arch=sm_86", "rtx3080", False),
        ("cuda nvidia/geforce-rtx-3080 -arch=sm_86", "rtx3080", True),
        ("cuda -arch=sm_90a", "h100", True),
        ("opencl -model=gfx906", "mi50", True),
        ("opencl -device=mali -model=unknown", "mi50", False),
        ("rocm -mcpu=gfx908", "mi50", False),
    ],
)
def test_which_targets_name_a_card(target, alias, matches):
    assert card_of(target).could_be(gpu(alias).device) == matches


@pytest.mark.parametrize(
    ("targets", "taken", "others"),
    [
        (["-model=1080ti", "-model=v100", "-model=jetson-nano"], 1, ["1080ti", "jetson-nano"]),
        (["-arch=sm_80", "-arch=sm_70"], 1, ["sm_80"]),
        (["-model=t4", "-model=unknown"], 1, ["t4"]),
        (["-model=t4", "-model=a100"], 0, ["t4", "a100"]),
    ],
)
def test_a_log_of_several_cards_gives_only_the_named_ones(connection, targets, taken, others):
    lines = (on_card(f"cuda {target}", 1e-5 * n) for n, target in enumerate(targets, start=1))
    report = imported(connection, *lines)
    assert report.imported == taken
    assert report.skipped == {f"measured on another card: {card}": 1 for card in others}


def test_a_log_of_one_other_card_is_taken_with_a_warning(connection, caplog):
    assert imported(connection, on_card("cuda -model=titanx")).imported == 1
    assert "built for titanx, and is stored as Tesla V100" in caplog.text


def test_the_command_says_what_it_assumed_and_what_would_help():
    Path("a.log").write_text(
        "\n".join([autotvm(), ansor(), ansor(["mine", 4, 6, 10], DENSE_TILES)])
    )
    command = ["import", "a.log", "--device", "v100", "--json"]
    done = autosched(*command)
    assert json.loads(done.stdout)["assumed_float32"] == 1
    assert "do not tell their dtype" in done.stderr and "as in --task" in done.stderr
    task = ["--task", "mine=dense(M,K,N)"]
    assert json.loads(autosched(*command, *task).stdout)["imported"] == 1
    scores = autosched("model", "score", "a.log", "--device", "v100", *task).stdout
    assert len(scores.splitlines()) == 3


@pytest.mark.parametrize(
    ("name", "device", "skipped"),
    [
        ("log_naming_three_cards.log", "v100", 2),
        ("autotvm_before_dilation_argument.log", "v100", 0),
        ("ansor_tutorial_argument_order.json", "v100", 0),
        ("autotvm_opencl_on_amd_gpu.log", "mi50", 0),
    ],
)
def test_the_reported_logs(name, device, skipped):
    done = autosched("import", shared("cases", name), "--device", device, "--json")
    report = json.loads(done.stdout)
    assert (report["imported"], sum(report["skipped"].values())) == (1, skipped)


def test_cocktailers_records_can_be_launched_wherever_they_ran():
    custom, spaces, launchable = tuple(map(parse_custom_task, COCKTAILER)), {}, []
    for file in find_logs([shared("corpus", "cocktailer", "v100")])[0]:
        for number, row in read_rows(file):
            record, timing = read_timed(row, custom)
            if timing.samples_ms and number % 10 == 0:
                workload = record.task.workload
                space = spaces.setdefault(workload, spaces_for(workload, gpu("v100"))[0])
                launchable.append(not space.tiling(record.schedule).broken_limit(gpu().device))
    assert len(spaces) == 12 and sum(launchable) > 0.98 * len(launchable)
