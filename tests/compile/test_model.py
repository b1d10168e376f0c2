import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tvm

from autosched import compile_model, tune
from autosched.backends.cpu.templates.direct.space import DirectConv2d
from autosched.backends.registry import CPU, spaces_for
from autosched.compile.build import build_model
from autosched.compile.guard import decisions
from autosched.db.store import Store
from autosched.devices.host import local_machine
from autosched.errors import AutoschedError, InputError
from autosched.graph import epilogues
from autosched.graph.extract import extract_kernels
from autosched.lookup.choose import Lookup, open_lookup
from autosched.lookup.machines import MachineFlags, resolve_target
from experiments import plain_tvm
from tests.compile.support import DB, OUTPUT, compiled, pretend_load, tune_convolutions
from tests.models import Net, checked, residual_net, rewritten
from tests.support import ROOT, FakeRunner, autosched, listed_kernels, run_tuner, timed


def test_tune_compile_and_run_in_plain_tvm():
    path = residual_net()
    listed = autosched("extract", path).stdout.split()
    refused = autosched("compile", path, "-o", OUTPUT, "--strict", "--json")
    assert (refused.returncode, OUTPUT.exists()) == (1, False)
    assert "run: autosched tune model.onnx" in refused.stderr
    assert {k["source"] for k in json.loads(refused.stdout)["kernels"]} == {"default"}

    tuned = json.loads(autosched("tune", path, "--trials", 3, "--json").stdout)["kernels"]
    assert sorted(k["workload"] for k in tuned for _ in range(k["count"])) == sorted(listed)
    finished = autosched("compile", path, "-o", OUTPUT, "--strict", "--json")
    result = json.loads(finished.stdout)
    assert {kernel["workload"] for kernel in result["kernels"]} == set(listed)
    assert {kernel["source"] for kernel in result["kernels"]} == {result["kept"]}
    assert sum(kernel["share"] for kernel in result["kernels"]) == pytest.approx(1)
    assert result["mlflow_run_id"]
    assert (result["checked"], result["check"]["not_checked"]) == (True, [])
    assert f"TVM_NUM_THREADS={result['threads']}" in finished.stderr
    assert "Wrote model.so, built for" in finished.stderr and result["library"] == "model.so"
    assert "input  in0: float32[1, " in finished.stderr
    assert result["signature"]["inputs"][0]["name"] == "in0"
    command = [sys.executable, "-P", plain_tvm.__file__, path, OUTPUT.resolve()]
    plain = json.loads(subprocess.check_output(command))
    assert plain["error"] < 1e-5 < plain["moved"]


def test_winograd_kernels_run_in_the_model_and_in_its_profile(connection):
    machine, store = local_machine(None), Store(connection)
    for kernel in extract_kernels(path := residual_net(), {}, machine):
        for space in spaces_for(kernel.workload, machine)[1:]:
            store.add_trial(
                store.add_kernel(machine, kernel.workload.line), None, timed(space.default, 0.5)
            )
    assert "winograd" in {
        c.space.algorithm for c in checked(path, Lookup(store, machine)).choices.values()
    }
    rows = listed_kernels(autosched("profile", path, "--json"))
    assert sum("winograd" in row["schedule"]["template"] for row in rows) == 1
    assert all(row["model_ms"] > 0 and row["limit_ms"] > 0 for row in rows)
    assert (
        "winograd" not in autosched("compile", path, "--no-winograd", "--no-check", "--json").stdout
    )


def generated_code():
    machine = local_machine(None)
    with open_lookup(DB, machine) as lookup:
        module = rewritten(Path("model.onnx"), lookup).module
    (library,) = build_model(module, CPU.model_builder(machine)).mod.imports
    return module.script() + library.inspect_source("asm")


def test_compiling_right_after_tuning_gives_the_code_of_a_new_process(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-scheme://")
    tune(residual_net(), trials=4)
    script = f"import sys; sys.path[0] = {str(ROOT)!r}; import {__name__} as m"
    script += "; print(m.generated_code())"
    assert generated_code() + "\n" == subprocess.check_output(
        [sys.executable, "-c", script], text=True
    )


def test_decisions_are_applied_stored_and_reused(connection, monkeypatch, caplog):
    pretend_load(monkeypatch, busy=False)
    tune_convolutions(connection, path := residual_net())
    monkeypatch.setattr(decisions, "clearly_slower", lambda *_: True)
    first = compiled(path)
    assert (first.kept, len(first.dropped_fusions)) == ("default", 2)
    assert first.times.compiled_ms == first.times.default_ms
    assert not any("relu" in kernel.workload for kernel in first.kernels)
    assert "default schedules measured faster" in caplog.text
    monkeypatch.setattr(decisions, "clearly_slower", lambda *_: pytest.fail("asked again"))
    for again in (compiled(path), compiled(path, check=False)):
        assert (again.kept, again.dropped_fusions) == (first.kept, first.dropped_fusions)


def test_a_decision_needs_a_margin_beyond_the_noise():
    assert decisions.clearly_slower([1.1, 1.2, 1.1, 0.5, 1.1], [1] * 5)
    assert not decisions.clearly_slower([1.02] * 5, [1] * 5)
    assert not decisions.clearly_slower([1.5, 1.5, 1.5, 0.7, 0.7], [1] * 5)


def test_stale_records_are_named_with_the_command(connection, monkeypatch, caplog):
    tune_convolutions(connection, path := residual_net())
    monkeypatch.setattr(DirectConv2d, "version", DirectConv2d.version + 1)
    assert compiled(path, check=False).kernels[0].source == "stale"
    assert "2 stale" in caplog.text
    assert "run: TUNE" in caplog.text


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong", "does not match ONNX Runtime.*The first to differ is the [A-Za-z]+ node"),
        ("/absent/c++", "no linker found"),
        ("false", "linker .* failed"),
    ],
)
def test_a_failed_compile_leaves_the_earlier_output(fault, message, monkeypatch, tmp_path):
    if fault == "wrong":
        monkeypatch.setattr(
            epilogues, "constant", lambda x, real=epilogues.constant: real(x * 1.01)
        )
    else:
        monkeypatch.setenv("CXX", fault)
    OUTPUT.write_text("earlier")
    with pytest.raises(AutoschedError, match=message):
        compiled(residual_net(), check=fault == "wrong")
    assert OUTPUT.read_text() == "earlier"
    assert {path.name for path in tmp_path.iterdir()} <= {"model.onnx", "model.so", "kernels.db"}


def named(device, threads=None):
    target = resolve_target(MachineFlags(device=device, threads=threads), DB, print)
    return target.machine, target.is_local


def test_builds_for_another_machine(connection):
    local = local_machine(None).device
    other = replace(local_machine(1), device=replace(local, name="Far Away 9000"), threads=24)
    kernels = extract_kernels(path := residual_net(), {}, other)
    run_tuner(connection, {kernels[0].workload: 1}, FakeRunner(other), trials=2)
    assert named("far away") == (other, False)
    assert named(local.name, threads=1) == (local_machine(1), True)
    with pytest.raises(InputError, match="Far Away 9000"):
        named("near")
    Path("cpu.json").write_text(json.dumps(other.device.description))
    result = json.loads(autosched("compile", path, "--device", "cpu.json", "--json").stdout)
    assert (result["kernels"][0]["source"], result["threads"], result["times"]) == (
        "tuned",
        24,
        None,
    )
    assert OUTPUT.read_bytes().startswith(b"\x7fELF")
    Path("cpu.json").write_text('{\n"name": oops}')
    with pytest.raises(InputError, match=r"cpu\.json, line 2"):
        named("cpu.json")


def test_compile_model_does_in_python_what_the_command_does(no_tracker, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    net = Net()
    path = net.save(net.Relu(net.conv(net.input("batch", 8, 6, 6), 8, 8)))
    options = {"shapes": {"batch": 2}, "threads": 1, "winograd": False}
    with pytest.raises(AutoschedError, match=r"--threads 1 --db .* --no-winograd --shape batch=2$"):
        compile_model(path, "model.so", strict=True, **options)
    assert not OUTPUT.exists()
    result = compile_model(str(path), "model.so", **options)
    assert result.checked and result.environment == {"TVM_NUM_THREADS": "1"}
    assert [kernel.source for kernel in result.kernels] == ["default"]
    assert capsys.readouterr().out == ""
    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(OUTPUT.resolve())), tvm.cpu())[
        "main"
    ]
    assert main(tvm.runtime.tensor(np.ones((2, 8, 6, 6), np.float32))).shape == (2, 8, 6, 6)
