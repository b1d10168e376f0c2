"""Checks what a compile stores, warns of and claims."""

import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tvm
from onnx import TensorProto

from autosched.backends.registry import CPU
from autosched.compile import memory
from autosched.compile.guard import decisions
from autosched.compile.guard.running import Profiler
from autosched.compile.profile import profile_onnx
from autosched.devices.host import local_machine
from autosched.devices.target import Target
from autosched.errors import AutoschedError, InputError
from autosched.graph.extract import extract_kernels
from autosched.lookup.choose import Lookup
from autosched.report.coverage import compile_summary
from tests.compile.support import DB, OUTPUT, compiled, if_node, pretend_load, tune_convolutions
from tests.models import Net
from tests.support import FakeRunner, run_tuner


@pytest.fixture(autouse=True)
def idle(monkeypatch):
    pretend_load(monkeypatch, busy=False)


ELSEWHERE = Target(local_machine(None), is_local=False)


def fused_layer():
    net = Net()
    return net.save(net.Relu(net.conv(net.input(1, 4, 16, 16), 4, 32, size=1)))


def summary(result):
    return " ".join(compile_summary(result))


def test_strict_passes_again_after_the_guard_drops_a_fusion(connection, monkeypatch):
    machine, path = local_machine(None), fused_layer()
    listed = {kernel.workload: kernel.count for kernel in extract_kernels(path, {}, machine)}
    run_tuner(connection, listed, FakeRunner(machine), trials=3)
    monkeypatch.setattr(decisions, "clearly_slower", lambda *_: True)
    assert compiled(path, strict=True).dropped_fusions
    product, tail = compiled(path, strict=True, check=False).kernels
    assert tail.share > 0.01
    assert (product.tunable, tail.tunable) == (True, False)


def test_a_busy_machine_settles_nothing_and_backs_no_claim(connection, monkeypatch, caplog):
    tune_convolutions(connection, path := fused_layer())
    pretend_load(monkeypatch, busy=True)
    monkeypatch.setattr(decisions, "clearly_slower", lambda *_: True)
    result = compiled(path)
    assert (result.busy, result.checked, result.kept) == (True, True, "tuned")
    assert not connection.query("SELECT * FROM decisions")
    assert "compile again on an idle machine" in caplog.text
    assert "back no claim" in summary(result)


def test_doubtful_records_are_named_with_the_command(monkeypatch, caplog):
    def choose(self, workload, real=Lookup.choose):
        return replace(real(self, workload), other_tvm="0.26.0", busy=True)

    monkeypatch.setattr(Lookup, "choose", choose)
    result = compiled(fused_layer(), check=False)
    assert "tuned with TVM 0.26.0. To time them again, run: TUNE --retime" in caplog.text
    assert "1 of the kernels were tuned on a busy machine" in caplog.text
    assert (result.checked, result.check.not_checked) == (False, ["--no-check was passed"])


def test_a_check_of_nothing_does_not_say_match(caplog):
    net = Net()
    result = compiled(net.save(net.Log(net.Sub(-1.0, net.Abs(net.input(9))))))
    assert not result.checked
    assert "could not be checked" in summary(result)
    assert "match" not in summary(result)
    assert "was never finite" in caplog.text


def test_both_branches_run_with_storage_of_their_own():
    net = Net()
    x, rate = net.input(4, 8), net.input(dtype=TensorProto.INT64)
    y = if_node(
        net,
        "resample",
        net.Equal(rate, 16000),
        lambda: net.Sin(net.MatMul(x, net.weights(8, 8))),
        lambda: net.Cos(net.MatMul(x, net.weights(8, 8))),
    )
    result = compiled(net.save(y))
    assert (result.check.samples, result.check.not_checked) == (5, [])


def test_real_inputs_are_used_and_the_checked_library_loads_in_silence(capfd):
    np.savez("real.npz", in0=np.arange(3 * 1024).reshape(3, 1, 4, 16, 16))
    result = compiled(fused_layer(), inputs=Path("real.npz"))
    assert (result.check.samples, result.check.values) == (3, 3 * 32 * 256)
    assert "on 3 real samples" in summary(result)
    tvm.runtime.load_module(str(OUTPUT.resolve()))
    assert "Scope" not in capfd.readouterr().err


@pytest.mark.parametrize("options", [{"check": False}, {"target": ELSEWHERE}])
def test_real_inputs_are_never_ignored(options):
    with pytest.raises(InputError, match="--inputs is for the check"):
        compiled(fused_layer(), inputs=Path("real.npz"), **options)


def test_time_in_generic_kernels_is_totalled_and_draws_no_advice_to_tune(caplog, monkeypatch):
    monkeypatch.setattr("autosched.graph.generic._may_matter", lambda _: False)
    net = Net()
    path = net.save(net.Relu(net.ConvTranspose(net.input(1, 1024, 8, 8), net.input(1024, 8, 5, 5))))
    compiled(path, check=False)
    assert re.search(r"a predicted \d+% of the time is in generic kernels", caplog.text)
    result = compiled(path)
    generic = [kernel for kernel in result.kernels if "(generic)" in kernel.name]
    assert result.generic_ms == sum(kernel.time_ms for kernel in generic)
    assert result.generic_share == pytest.approx(result.generic_ms / result.times.kernels_ms)
    assert "of the time is in generic kernels (conv2d_transpose" in caplog.text
    assert "Generic kernels, which cannot be tuned" in summary(result)
    assert "TUNE" not in caplog.text


@pytest.mark.parametrize("where", ["input", "inside"])
def test_tensors_that_cannot_fit_are_refused(where):
    net = Net()
    if where == "input":
        y = net.Relu(net.input(10**5, 10**5, 100))
    else:
        y = net.ReduceMax(net.MatMul(net.input(10**6, 1), net.input(1, 10**6)))
    path = net.save(y)
    for options in ({}, {"check": False}, {"target": ELSEWHERE}):
        with pytest.raises(InputError, match="cannot fit in memory: its tensors take"):
            compiled(path, **options)
    with pytest.raises(InputError, match="cannot fit in memory"):
        profile_onnx(path, CPU.local_target(), DB, {})


def test_a_model_that_fits_only_without_the_check_says_so(monkeypatch):
    monkeypatch.setattr(memory, "usable_memory_bytes", lambda: 200_000)
    with pytest.raises(InputError, match="pass --no-check"):
        compiled(fused_layer())


def test_a_linker_that_runs_out_of_space_is_not_blamed(monkeypatch):
    linker = Path("linker").resolve()
    linker.write_text("#!/bin/sh\necho 'ld: final link failed: No space left on device'\nexit 1\n")
    linker.chmod(0o755)
    monkeypatch.setenv("CXX", str(linker))
    with pytest.raises(AutoschedError, match=r"^no space is left for the library"):
        compiled(fused_layer(), check=False)


def test_a_temporary_folder_too_small_for_the_weights_is_named(monkeypatch):
    disk = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk._replace(free=2**20))
    with pytest.raises(AutoschedError, match=r"temporary folder .* is too full"):
        compiled(fused_layer(), check=False)


def test_names_that_are_not_utf_8(monkeypatch):
    (folder := Path(os.fsdecode(b"caf\xe9")).resolve()).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    path = fused_layer().rename(folder / os.fsdecode(b"mod\xe8le.onnx"))
    compiled(path, output=path.with_suffix(".so"), check=False)
    assert path.with_suffix(".so").read_bytes().startswith(b"\x7fELF")


def test_an_interrupt_while_kernels_are_timed_stays_an_interrupt(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Profiler, "_around_call", interrupted)
    with pytest.raises(KeyboardInterrupt):
        compiled(fused_layer())
