import os
import pty
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from autosched.commands.inputs import Input
from autosched.compile.rewrite import fusion_key
from autosched.db import runs
from autosched.db.decisions import recall_decision, record_decision
from autosched.db.inputs import InputFile
from autosched.db.store import PREDICTED, Store
from autosched.errors import AutoschedError, InputError
from autosched.lookup.choose import Lookup
from autosched.measure.records import Outcome, Trial
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.kernel_list import ListedKernel
from autosched.workloads.post_ops import RELU
from tests.db.tuned import as_json, command, tune_input, tune_list
from tests.support import AUTOSCHED, LARGE, MACHINE, SMALL, default_of, gpu, stored_trials

FUSED = replace(SMALL, epilogue=Epilogue.of(True, False, RELU))


def source_of(connection, workload):
    return Lookup(Store(connection), MACHINE).choose(workload).source


def test_show_gives_the_schedule_code_history_and_nodes(connection):
    listed = [ListedKernel(SMALL, 2, "", ("/layer1/Conv", "evil\x1b[2J"))]
    tune_input(connection, Input(InputFile(Path("m.onnx"), {}), listed))
    connection.query("UPDATE verdicts SET busy = 1")
    (shown,) = as_json("show", SMALL.name)["kernels"]
    assert [shown] == as_json("show", f" {SMALL.line.upper()} ")["kernels"]
    assert shown["schedule"] == as_json("status")["kernels"][0]["schedule"]
    assert shown["inputs"] == [
        {"input": 1, "name": "m.onnx", "count": 2, "nodes": list(listed[0].nodes)}
    ]
    assert (len(shown["trials"]), len(shown["verdicts"])) == (2, 1)
    text = command("show", SMALL.name).stdout
    for words in ("/layer1/Conv", r"evil\x1b", "tile_pixels=", "random", "busy", "prim_func"):
        assert words in text


def test_show_gives_cuda_and_says_that_a_schedule_was_only_predicted(connection):
    store = Store(connection, PREDICTED)
    trial = Trial(default_of(SMALL, gpu()), Outcome.OK, predicted_ratio=1.0)
    store.add_trial(store.add_kernel(gpu(), SMALL.line), None, trial)
    text = command("show", SMALL.name).stdout
    assert "__global__" in text and "Its grid is" in text and "predicted, and never timed" in text


def test_show_gives_no_code_for_a_stale_schedule(connection):
    tune_list(connection, "a.txt", {SMALL: 1})
    for table in ("trials", "verdicts"):
        connection.query(f"UPDATE {table} SET template_version = 0")
    (shown,) = as_json("show", SMALL.name)["kernels"]
    assert (shown["origin"], shown["code"]) == ("stale", [])
    assert "measured (stale)" in command("show", SMALL.name).stdout


@pytest.mark.parametrize("verb", [["show"], ["forget", "--yes"]])
def test_an_ambiguous_or_unknown_name_gets_the_candidates(connection, verb):
    wide, tall = (replace(SMALL, padding=padding) for padding in [(0, 1, 0, 1), (1, 0, 1, 0)])
    tune_list(connection, "a.txt", {wide: 1, tall: 1, LARGE: 1})
    for text, candidates in [
        (SMALL.label, {wide, tall}),
        ("128", {LARGE}),
        ("%", {wide, tall, LARGE}),
    ]:
        with pytest.raises(InputError) as refusal:
            command(*verb, text)
        assert {w for w in (wide, tall, LARGE) if w.line in str(refusal.value)} == candidates
    assert len(stored_trials()) == 6


def test_forget_removes_one_kernel_whole_and_a_tune_starts_it_afresh(connection):
    tune_list(connection, "a.txt", {FUSED: 1, LARGE: 1})
    store = Store(connection)
    keys = [fusion_key(Lookup(store, MACHINE).choose(workload)) for workload in (FUSED, LARGE)]
    for key in keys:
        record_decision(store, MACHINE, key, True, {})
    store.of_origin(PREDICTED).add_trial(1, None, Trial(default_of(FUSED), Outcome.OK))
    (removed,) = as_json("forget", FUSED.name, "--yes")["forgotten"]
    assert (removed["trials"], removed["verdicts"]) == (3, 1)
    assert source_of(connection, FUSED) != "tuned" and source_of(connection, LARGE) == "tuned"
    assert [recall_decision(store, MACHINE, key) for key in keys] == [None, True]
    status = as_json("status")
    assert [kernel["name"] for kernel in status["kernels"]] == [LARGE.name]
    assert (status["inputs"][0]["untimed"], status["inputs"][0]["total_ms"]) == (1, None)
    with pytest.raises(InputError, match="has no records of"):
        command("show", FUSED.line)
    tune_list(connection, "a.txt", {FUSED: 1, LARGE: 1})
    assert len(stored_trials()) == 4 and source_of(connection, FUSED) == "tuned"


def test_forget_names_the_variants_that_keep_a_kernel_tuned(connection, caplog):
    tune_list(connection, "a.txt", {FUSED: 1, SMALL: 1, LARGE: 1})
    (removed,) = as_json("forget", FUSED.name, "-y")["forgotten"]
    assert removed["tuned_variants"] == [SMALL.line] and SMALL.line in caplog.text
    command("forget", SMALL.line, LARGE.name, "-y")
    assert source_of(connection, FUSED) == "default"


def test_forget_can_keep_to_one_machine(connection):
    for threads in (1, 2):
        tune_list(connection, "a.txt", {SMALL: 1}, replace(MACHINE, threads=threads))
    assert len(as_json("show", SMALL.name)["kernels"]) == 2
    command("forget", SMALL.name, "--device", MACHINE.device.name, "--threads", 1, "--yes")
    assert [kernel["threads"] for kernel in as_json("status")["kernels"]] == [2]


def test_forget_refuses_only_a_kernel_that_a_live_tune_lists(connection):
    tune_list(connection, "a.txt", {SMALL: 1, LARGE: 1})
    live = runs.begin_run(connection, {})
    runs.submit_task(connection, live, 1, 1, 10)
    for _ in ("while it holds the task", "after another run took the task, and ended"):
        with pytest.raises(AutoschedError, match=f"process id {os.getpid()} is using"):
            command("forget", SMALL.name, "--yes")
        tune_list(connection, "b.txt", {SMALL: 1})
    command("forget", LARGE.name, "--yes")
    runs.end_run(connection, live)
    command("forget", SMALL.name, "--yes")
    assert not stored_trials()


def test_forget_asks_in_a_terminal_and_refuses_without_one(connection):
    tune_list(connection, "a.txt", {SMALL: 1})
    with pytest.raises(InputError, match=r"(?s)no terminal.*--yes.*2 trials and 1 verdict"):
        command("forget", SMALL.name)
    keyboard, terminal = pty.openpty()
    for answer, status, left in ((b"\n", 1, 2), (b"y\n", 0, 0)):
        os.write(keyboard, answer)
        done = subprocess.run(
            [*AUTOSCHED, "forget", SMALL.name], stdin=terminal, capture_output=True, timeout=60
        )
        assert (done.returncode, len(stored_trials())) == (status, left)
        assert b"[y/N]" in done.stderr
    os.close(keyboard)
    os.close(terminal)
