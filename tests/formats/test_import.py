import gzip
import json
import math
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autosched.backends.cuda.cubins import kernels_of
from autosched.backends.registry import spaces_for
from autosched.db.store import IMPORTED, Store
from autosched.formats.logs.files import find_logs, read_rows
from autosched.formats.logs.importer import Importer
from autosched.formats.logs.readers import read_record, read_timed
from autosched.formats.logs.record import SkippedError
from autosched.lookup.choose import Lookup
from autosched.measure.reference import ReferenceData
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.post_ops import RELU
from tests.emulator import run_program
from tests.formats.logs import CONV, ansor, autotvm, metaschedule, tensor
from tests.support import autosched, gpu, shared

DENSE_SPLITS = {"tile_x": [-1, 1, 4, 2], "tile_y": [-1, 2, 3, 1], "tile_k": [-1, 2, 5]}
FUSED = replace(CONV, epilogue=Epilogue.of(True, False, RELU))


def imported(connection, *lines, raw=None):
    Path("a.log").write_bytes("\n".join(lines).encode() if raw is None else raw)
    with closing(Importer(connection, lambda: gpu("v100"))) as importer:
        importer.read(Path("a.log"))
    return importer.report


@pytest.mark.parametrize(
    ("line", "grid", "block", "shared_floats"),
    [
        (autotvm(), (3, 4, 2), (4, 3, 2), [4 * 5 * 4, 8 * 4 * 3]),
        (
            autotvm(
                "tvm_conv2d_nchw_tune_op",
                [[1, 8, 12, 12], [16, 8, 3, 3], [1, 16, 12, 12], [1, 1], [1, 1], [1, 1]],
                version=0.1,
            ),
            (3, 4, 2),
            (4, 3, 2),
            [80, 96],
        ),
        (ansor(), (12, 1, 1), (24, 1, 1), [4 * 8 * 4, 96]),
        (metaschedule(), (12, 1, 1), (24, 1, 1), [128, 96]),
        (
            autotvm(
                "depthwise_conv2d_nchw.cuda",
                [tensor(2, 8, 12, 12), tensor(8, 1, 3, 3), 2, "SAME", 1, "float32"],
                {"tile_f": [-1, 1, 2, 1], "tile_y": [-1, 2, 3, 1], "tile_x": [-1, 1, 3, 1]},
            ),
            (2, 1, 8),
            (3, 3, 2),
            [2 * 13 * 7, 18],
        ),
        (
            autotvm(
                "dense_large_batch.gpu", [tensor(16, 20), tensor(20, 18)], DENSE_SPLITS, unroll=None
            ),
            (2, 3, 1),
            (4, 3, 1),
            [80, 60],
        ),
        (
            autotvm("tvm_matmul_tune_op", [18, 20, 16], DENSE_SPLITS, version=0.1),
            (2, 3, 1),
            (4, 3, 1),
            [60, 80],
        ),
        (
            autotvm(
                "batch_matmul.cuda",
                [tensor(3, 8, 6), tensor(3, 6, 10), None, None, False, False],
                {"tile_y": [-1, 2, 2], "tile_x": [-1, 5, 1], "tile_k": [-1, 3]},
            ),
            (2, 2, 3),
            (5, 2, 1),
            [12, 15],
        ),
    ],
    ids=range(8),
)
def test_a_record_keeps_its_launch_and_tiles_and_is_right(line, grid, block, shared_floats):
    record = read_record(json.loads(line))
    reference = ReferenceData(record.task.workload)
    program = spaces_for(reference.workload, gpu("v100"))[0].program(record.schedule)
    (kernel,) = kernels_of(program)
    assert (kernel.grid, kernel.block, [size for _, size in kernel.shared]) == (
        grid,
        block,
        shared_floats,
    )
    assert not record.task.lossy
    assert reference.mismatch(run_program(program, reference.workload, reference.tensors)) is None


def test_every_spelling_of_padding_gives_one_key():
    lines = [autotvm(padding=padding) for padding in (1, "SAME", [1, 1], [1, 1, 1, 1])] + [ansor()]
    assert {read_record(json.loads(line)).task.workload for line in lines} == {CONV}
    assert read_record(json.loads(metaschedule())).task.workload == FUSED


def test_every_line_is_accounted_for_and_importing_twice_adds_nothing(connection):
    hashed = [
        "0" * 32,
        [1, 16, 12, 12],
        [1, 8, 12, 12],
        [16, 8, 3, 3],
        [1, 16, 1, 1],
        [1, 16, 12, 12],
    ]
    lines = [
        autotvm(),
        autotvm(seconds=1e9, error=7),
        autotvm("group_conv2d_nchw.cuda"),
        autotvm("conv2d_nchw_winograd.cuda"),
        autotvm(arguments=[tensor(1, 8, 12, 12, dtype="float16")]),
        autotvm(seconds=-1),
        ansor(target="llvm"),
        ansor(hashed),
        metaschedule(("data_pack", "bgemm")),
        metaschedule(),
        '{"other": 1}',
        ansor()[:90],
    ]
    report = imported(connection, *lines)
    assert (report.imported, report.failures, sum(report.lossy.values())) == (4, 1, 1)
    assert report.skipped == {
        "unknown task 'group_conv2d_nchw.cuda'": 1,
        "Winograd": 2,
        "not float32": 1,
        "a malformed record": 1,
        "not for a GPU": 1,
        "not a tuning record": 1,
        "a torn line, or not JSON": 1,
    }
    assert report.first_skipped["a torn line, or not JSON"] == "a.log, line 12"
    assert any(line.endswith("e+bias_add") for _, line in report.workloads)
    again = imported(connection, *reversed(lines))
    assert (again.imported, again.duplicates) == (0, 4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_how_a_log_was_saved_does_not_matter(connection, encoding, pack):
    report = imported(
        connection, raw=pack(f"# tuned\r\n{autotvm()}\r\n\r\n{ansor()}".encode(encoding))
    )
    assert (report.imported, report.skipped) == (2, {})


def test_a_cut_gzip_keeps_what_came_before(connection):
    lines = "\n".join(autotvm(seconds=1e-5 * math.sqrt(n)) for n in range(1, 2001))
    whole = gzip.compress(lines.encode())
    report = imported(connection, raw=whole[: len(whole) // 2])
    assert 900 < report.imported < 1100 and sum(report.skipped.values()) == 1


@settings(max_examples=400)
@given(st.sampled_from([autotvm(), autotvm(version=0.1), ansor(), metaschedule()]), st.data())
def test_a_damaged_record_is_skipped_or_can_be_built(line, data):
    holder = place = row = json.loads(line)
    while (
        isinstance(place, list | dict) and place and (place is row or data.draw(st.integers(0, 7)))
    ):
        holder = place
        place = holder[
            key := data.draw(
                st.sampled_from(list(place if isinstance(place, dict) else range(len(place))))
            )
        ]
    holder[key] = data.draw(
        st.sampled_from([None, 0, -1, 2.5, 10**30, "x", [], {}, [[]], True, math.nan])
    )
    try:
        record, timing = read_timed(row)
    except SkippedError:
        return
    assert all(time > 0 for time in timing.samples_ms)
    space = spaces_for(record.task.workload, gpu("v100"))[0]
    assert space.tiling(record.schedule).broken_limit(gpu().device) or space.program(
        record.schedule
    )


def test_imported_records_guide_but_are_never_tuned(connection):
    imported(connection, autotvm())
    lookup = Lookup(Store(connection), gpu("v100"))
    kernel = lookup.records[CONV]
    assert (
        Store(connection).trial_count(kernel),
        Store(connection, IMPORTED).trial_count(kernel),
    ) == (0, 1)
    assert lookup.choose(CONV).source != "tuned"


def test_the_command_reads_folders_and_says_what_it_did():
    Path("logs/deep").mkdir(parents=True)
    Path("logs/deep/a.log.gz").write_bytes(gzip.compress(autotvm().encode()))
    Path("logs/b.json").write_text(f"{ansor()}\n{autotvm('mystery')}\n")
    done = autosched("import", "logs", "--device", "a100")
    assert done.returncode == 0
    assert "Imported 2 records" in done.stdout and "unknown task 'mystery'" in done.stdout
    assert "a100 means NVIDIA A100-SXM4-40GB" in done.stderr and "built for sm_70" in done.stderr
    assert json.loads(autosched("status", "--json").stdout)["kernels"][0]["status"] == "imported"
    Path("empty.log").touch()
    for arguments, words in [
        (["logs"], "--device"),
        (["logs", "--device", "avx2"], "is a CPU"),
        (["nowhere", "--device", "a100"], "nowhere"),
        (["empty.log", "--device", "a100"], "no record"),
    ]:
        refused = autosched("import", *arguments)
        assert refused.returncode == 2 and words in refused.stderr


def test_the_public_logs_can_be_launched_wherever_they_ran():
    files, _ = find_logs([shared("corpus", "bennu"), shared("corpus", "rammer", "relay_rewritten")])
    spaces, checked = {}, 0
    for file in files:
        for number, row in read_rows(file):
            try:
                record, timing = read_timed(row) if number % 20 == 1 else (None, None)
            except SkippedError:
                continue
            if record and timing.samples_ms:
                workload = record.task.workload
                if workload not in spaces:
                    spaces[workload] = spaces_for(workload, gpu())[0]
                assert spaces[workload].tiling(record.schedule).broken_limit(gpu().device) is None
                checked += 1
    assert checked > 1000
