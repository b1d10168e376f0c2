"""Expressions tune on this CPU as a kernel list, and their kernels match the evaluation."""

from pathlib import Path

import numpy as np
import pytest

from autosched import InputError, load_kernel
from tests.antares.cases import CASES, CELL, SOFTMAX, recorded
from tests.antares.evaluation import assert_matches, random_inputs
from tests.support import autosched, listed_kernels


def assert_runs(text, source):
    kernel, inputs = load_kernel(text, threads=1), random_inputs(text)
    results = kernel(*inputs.values())
    assert_matches(results if isinstance(results, tuple) else [results], text, inputs)
    assert kernel.source == source


def tune_and_check(expressions):
    Path("list.txt").write_text("\n".join(expressions))
    kernels = listed_kernels(autosched("tune", "list.txt", "--trials", 3, "--threads", 1, "--json"))
    assert sum(kernel["count"] for kernel in kernels) == len(expressions)
    assert {kernel["status"] for kernel in kernels} == {"completed"}
    for text in expressions:
        assert_runs(text, "tuned")
    return kernels


def test_the_recorded_lstm_tunes(no_tracker):
    tune_and_check([request["expression"] for request in recorded() if request["model"] == "lstm"])


def test_a_list_of_expressions_tunes_beside_the_library(no_tracker):
    product, cell, softmax = tune_and_check([CASES["square, transposed"][0], CELL, SOFTMAX])
    assert product["library_ms"] and product["schedule"]["template"].startswith("cpu.matmul")
    assert cell["schedule"]["template"] == "cpu.elementwise"
    assert softmax["op"] == "expression"
    assert cell["name"] in autosched("show", "--", CELL).stdout


@pytest.mark.parametrize("name", CASES)
def test_each_form_runs_untuned(name):
    assert_runs(CASES[name][0], "default")


def test_a_wrong_call_says_what_the_kernel_takes():
    kernel = load_kernel(SOFTMAX, threads=1)
    with pytest.raises(InputError, match="takes just input0"):
        kernel()
    with pytest.raises(InputError, match=r"input0 has shape \(2,\)"):
        kernel(np.zeros(2, np.float32))
