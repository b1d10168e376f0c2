"""A user's own function or module is tuned, and gets back into their pipeline."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import optuna
import pytest
import tvm
from tvm import relax, te

import autosched
from autosched.backends.cpu.measurer import CpuMeasurer
from autosched.commands.import_records import import_records
from autosched.db.store import Store
from autosched.devices.host import local_machine
from autosched.graph.extract import extract_kernels
from autosched.graph.isolation import module_of
from autosched.graph.programs import read_program
from autosched.lookup.choose import Lookup
from autosched.measure.protocol import Action, Request
from autosched.measure.reference import ReferenceData
from tests import support
from tests.models import Net, checked
from tests.sketches.operators import distance, function, numpy_distance
from tests.support import MACHINE, ROOT, run_tuner

TARGET = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}


def test_the_example_goes_from_te_to_a_faster_stock_build(no_tracker):
    page = (ROOT / "docs" / "any-operator.md").read_text()
    definition, tuning, building = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:3]
    Path("manhattan.py").write_text(definition)
    short = tuning.replace("trials=64", "trials=6")
    subprocess.run([sys.executable, "-c", short], check=True)
    (command,) = re.findall(r"^    autosched (export --format metaschedule.*)", page, re.MULTILINE)
    assert support.autosched(*command.split()).returncode == 0

    without_us = f"import sys; sys.modules['autosched'] = None\n{building}"
    printed = subprocess.run([sys.executable, "-c", without_us], check=True, capture_output=True)
    assert b"tuned" in printed.stdout

    for flags in (["report"], ["export", "--format", "optuna", "-o", "studies.db"]):
        assert support.autosched(*flags).returncode == 0
    study = optuna.load_study(study_name=None, storage="sqlite:///studies.db")
    assert len(study.trials) == 5 and study.best_params["template"] == "cpu.sketch"


def model():
    """Returns a module with a function of its own, an operator with no template, and a product."""
    builder = relax.BlockBuilder()
    a, b, output = distance()
    own = builder.add_func(te.create_prim_func([b, a, output]).without_attr("global_symbol"), "own")
    x, y = (
        relax.Var(n, relax.TensorType(s, "float32")) for n, s in (("x", (24, 12)), ("y", (16, 12)))
    )
    rng = np.random.default_rng(0)
    distances = relax.call_tir(own, [y, x], relax.TensorType((24, 16), "float32"))
    product = relax.op.matmul(distances, relax.const(rng.random((16, 16), "float32")))
    weights = relax.const(rng.random((4, 2, 2, 2, 2), "float32") - 0.5)
    volume = relax.op.nn.conv3d(relax.op.reshape(product, (1, 2, 4, 6, 8)), weights)
    return module_of([x, y], relax.op.nn.softmax(relax.op.nn.relu(volume)), builder)


def run(module):
    rng = np.random.default_rng(1)
    inputs = [tvm.runtime.tensor(rng.random((n, 12), "float32") / 9) for n in (24, 16)]
    return relax.VirtualMachine(tvm.compile(module, tvm.target.Target(TARGET)), tvm.cpu())["main"](
        *inputs
    ).numpy()


def operators_in(module):
    return set(re.findall(r"R\.(nn\.\w+|matmul)\(", module["main"].script()))


def test_a_module_is_tuned_applied_and_exported(no_tracker, monkeypatch):
    monkeypatch.setattr("autosched.search.budget._FINALS_S", 0.05)
    expected = run(model())
    untouched = autosched.ApplyTunedKernels(target=TARGET, only_tuned=True)(model())
    assert operators_in(untouched) == operators_in(model())

    kernels = autosched.tune(model(), trials=3, early_stop=False).kernels
    assert sum(kernel.op == "expression" for kernel in kernels) == 2

    whole = autosched.ApplyTunedKernels(target=TARGET, strict=True)
    np.testing.assert_allclose(run(whole(model())), expected, rtol=1e-3, atol=1e-6)
    assert [k.source for k in whole.coverage if k.workload.startswith("expression")] == [
        "tuned"
    ] * 2

    partly = autosched.ApplyTunedKernels(target=TARGET, only_tuned=True)(model())
    assert operators_in(partly) == {"nn.softmax"}
    np.testing.assert_allclose(run(partly), expected, rtol=1e-3, atol=1e-6)

    done = support.autosched("export", "--format", "metaschedule", "-o", "tuned", "--json")
    exported = json.loads(done.stdout)["kernels"]
    assert all(bool(k["entries"]) == k["workload"].startswith("expression") for k in exported)
    assert all("ApplyTunedKernels" in k["reason"] for k in exported if not k["entries"])
    with tvm.target.Target(TARGET | {"num-cores": 2}):
        stock = relax.transform.MetaScheduleApplyDatabase("tuned")(
            relax.get_pipeline("zero")(model())
        )
    scheduled = [
        name.name_hint for name, f in stock.functions_items() if "tirx.is_scheduled" in f.attrs
    ]
    assert sorted(scheduled) == ["fused_conv3d_relu", "own"]
    np.testing.assert_allclose(run(stock), expected, rtol=1e-3, atol=1e-6)


def test_a_stock_record_becomes_the_first_trial(connection):
    from tvm.s_tir import meta_schedule

    from autosched.backends.registry import spaces_for
    from autosched.sketches.generator import DesignSpace
    from autosched.sketches.reader import read_function

    machine = local_machine(None)
    own = function("distance")
    space = spaces_for(read_function(own).expression, machine)[0]
    theirs = space.refit({"sketch": 1, "t0.i0.2": 3, "t0.i1.3": 8, "t0.k0.1": 4, "unroll": 64})
    Path("stock").mkdir()
    database = meta_schedule.database.JSONDatabase(work_dir="stock")
    trace = DesignSpace(own, space.rules()).replay(theirs.knobs).trace
    target = tvm.target.Target(TARGET | {"num-cores": machine.threads})
    workload = database.commit_workload(tvm.IRModule({"main": own}))
    database.commit_tuning_record(
        meta_schedule.database.TuningRecord(trace, workload, [1e-5], target)
    )
    for imported in (1, 0):
        report = import_records(
            [Path("stock")], device=None, tasks=[], db=connection.path, say=print
        )
        assert (report.imported, report.skipped) == (imported, {})
    tuned = run_tuner(connection, {space.workload: 1}, CpuMeasurer(machine), trials=1)
    assert tuned.new_trials[0].schedule == theirs


def test_given_inputs_reach_the_worker_and_change_no_key():
    a, b = (np.full((rows, 12), rows, "float32") for rows in (24, 16))
    (plain,) = read_program(function("distance"), MACHINE, None, templates=True).counts
    (given,) = read_program(function("distance"), MACHINE, {"b": b, "a": a}, templates=True).counts
    sent = Request.from_dict(json.loads(json.dumps(Request(Action.MEASURE, given).as_dict())))
    assert given.line == plain.line
    np.testing.assert_allclose(ReferenceData(sent.workload).expected, *numpy_distance(a, b))
    with pytest.raises(autosched.InputError, match="must hold a, b"):
        read_program(function("distance"), MACHINE, [a], templates=True)
    with pytest.raises(autosched.InputError, match="a has shape"):
        read_program(function("distance"), MACHINE, [b, a], templates=True)


def test_a_modules_inputs_give_each_function_its_own():
    inputs = [np.full((rows, 12), rows, "float32") for rows in (24, 16)]
    counts = read_program(model(), MACHINE, inputs, templates=True).counts
    own, conv = (ReferenceData(w) for w in counts if w.op == "expression")
    assert np.array_equal(own.tensors["x0"], inputs[0]) and conv.tensors["x0"].min() > 10


def test_a_generic_kernel_with_a_real_share_is_fused_listed_and_tuned(connection):
    net = Net()
    # With weights that vary, no template serves it.
    grown = net.ConvTranspose(net.input(1, 8, 8, 8), net.input(8, 8, 2, 2), strides=[2, 2])
    path, machine = net.save(net.Relu(grown)), local_machine(None)
    (kernel,) = extract_kernels(path, {}, machine)
    assert kernel.workload.op == "expression" and "max(" in kernel.workload.line
    run_tuner(connection, {kernel.workload: 1}, CpuMeasurer(machine), trials=3)
    rewritten = checked(path, Lookup(Store(connection), machine))
    assert rewritten.choices[kernel.workload].source == "tuned" and not rewritten.generic
