"""Holds docs/architecture.md to the code."""

import ast
import re

import numpy as np
import pytest

from autosched.backends.cpu.measurer import CpuMeasurer
from autosched.backends.cpu.template_list import TEMPLATES
from autosched.backends.registry import spaces_for
from autosched.db.store import Store
from autosched.devices.host import local_machine
from autosched.graph.extract import extract_kernels
from autosched.lookup.choose import Lookup
from autosched.measure.records import Verdict
from tests.models import Net, checked
from tests.support import ROOT, run_tuner

PAGE = (ROOT / "docs" / "architecture.md").read_text()
PACKAGE = ROOT / "autosched"


@pytest.fixture
def few_rows():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    defined = {"__name__": __name__}
    exec(example, defined)
    TEMPLATES.append(defined["FewRows"])
    yield defined["FewRows"]
    TEMPLATES.pop()


def dense_layer():
    net = Net()
    product = net.MatMul(net.input(3, 24), net.weights(24, 64))
    return net.save(net.Relu(net.Add(product, net.weights(64))))


def test_the_example_template_is_searched_checked_and_compiled(few_rows, connection):
    machine, path = local_machine(None), dense_layer()
    (kernel,) = extract_kernels(path, {}, machine)
    measurer = CpuMeasurer(machine)
    run = run_tuner(connection, {kernel.workload: 1}, measurer, trials=5)
    assert few_rows.template in {trial.schedule.template for trial in run.new_trials}

    space = spaces_for(kernel.workload, machine)[-1]
    schedules = [space.schedule(point) for point in space.sample(np.random.default_rng(0), 12)]
    trials = [measurer.measure(kernel.workload, schedule, None) for schedule in schedules]
    assert len(trials) >= 6 and {trial.outcome for trial in trials} <= {"ok", "cut"}

    store = Store(connection)
    (kernel_id,) = run.kernel_ids.values()
    store.add_verdict(kernel_id, run.id, Verdict(space.default, 1.0, 2.0, "none", None), 5)
    (choice,) = checked(path, Lookup(store, machine)).choices.values()
    assert (choice.source, choice.schedule) == ("tuned", space.default)


def test_each_file_that_the_page_names_exists():
    named = set(re.findall(r"`((?:\w+/)+\w+\.(?:py|md|json))`", PAGE))
    missing = {
        name for name in named if not (PACKAGE / name).exists() and not (ROOT / name).exists()
    }
    assert missing == {"backends/cpu/templates/few_rows/space.py"}


def test_only_back_ends_and_devices_ask_which_kind_of_device_they_have():
    def is_a_kind(node):
        named = isinstance(node, ast.Name) and node.id in ("Cpu", "Gpu", "CPU", "CUDA")
        return named or (isinstance(node, ast.Constant) and node.value in ("cpu", "cuda", "gpu"))

    def operands_tested(node):
        if isinstance(node, ast.Compare):
            return [node.left, *node.comparators]
        is_isinstance = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance"
        return node.args[1:] if is_isinstance else []

    asking = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).parts[0] not in ("backends", "devices")
        for node in ast.walk(ast.parse(path.read_text()))
        if any(is_a_kind(part) for operand in operands_tested(node) for part in ast.walk(operand))
    ]
    assert asking == []
