"""Compiles ONNX's own operator cases with no guard, and counts the right, refused and wrong ones.

A case with several inputs also runs with all but the first as constants, as real models have
them. Only the cases that ONNX Runtime passes count. It exits with 1 if any is wrong or crashes.

The *usual* cases are those of plain tensors, in the form that has only one input left.
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm
from onnx import TensorProto, numpy_helper
from tvm import relax

from autosched.backends.registry import CPU
from autosched.compile.build import build_model
from autosched.compile.rewrite import Rewriter
from autosched.devices.host import local_machine
from autosched.errors import InputError
from autosched.graph.onnx.file import load_model
from autosched.graph.onnx.forms import operator_of
from autosched.graph.onnx.importer import to_relax
from autosched.lookup.choose import Lookup
from autosched.system.onnx_runtime import open_session
from experiments import raw

OUTCOMES = RIGHT, REFUSED, WRONG, CRASHED = "right", "refused", "wrong", "crashed"
_LIMIT_S = 300
_PLAIN_TYPES = {
    *(TensorProto.BOOL, TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE),
    *(getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)),
}


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]
    expected: list[Any]

    @property
    def is_usual(self) -> bool:
        graph = self.model.graph
        types = {entry.type.tensor_type.elem_type for entry in (*graph.input, *graph.output)}
        types |= {tensor.data_type for tensor in graph.initializer}
        return len(self.inputs) <= 1 and types <= _PLAIN_TYPES

    @property
    def operator(self) -> str | None:
        """Returns the one operator that the case is of, or None if it spells out a function."""
        nodes = self.model.graph.node
        return operator_of(nodes[0]) if len(nodes) == 1 and "_expanded" not in self.name else None


def cases_of(tests: Iterable[Any]) -> Iterator[Case]:
    """Yields the cases among ONNX's whose inputs are tensors."""
    for test in tests:
        inputs, expected = (list(map(_plain, values)) for values in test.data_sets[0])
        if not all(isinstance(array, np.ndarray) for array in inputs):
            continue
        feed = dict(zip((entry.name for entry in test.model.graph.input), inputs, strict=False))
        yield Case(test.name, test.model, feed, expected)
        if len(feed) > 1:
            first, *others = feed
            model = onnx.ModelProto()
            model.CopyFrom(test.model)
            del model.graph.input[1:]
            model.graph.initializer.extend(numpy_helper.from_array(feed[n], n) for n in others)
            yield Case(f"{test.name}, with constants", model, {first: feed[first]}, expected)


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def difference(results: Any, expected: Any) -> str | None:
    """Says how nested lists of arrays differ, if they do."""
    if isinstance(expected, list):
        if len(results) != len(expected):
            return f"{len(results)} outputs for {len(expected)}"
        return next(filter(None, map(difference, results, expected)), None)
    result = results.numpy() if hasattr(results, "numpy") else np.asarray(results)
    expected = _plain(expected)
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return f"{result.dtype}{result.shape} for {expected.dtype}{expected.shape}"
    same = result == expected
    if expected.dtype.kind == "f":
        same = np.isclose(result, expected, rtol=1e-3, atol=1e-5, equal_nan=True)
    return None if np.all(same) else f"{result[~same][:3]} for {expected[~same][:3]}"


def compiled(path: Path) -> Any:
    """Returns a function from a model's arrays by name to the list of its outputs."""
    machine = local_machine(threads=1)
    model = load_model(path, {})
    lookup = Lookup(None, machine)
    module = Rewriter(to_relax(path, model), lookup).rewrite(lookup.choose).module
    main = relax.VirtualMachine(build_model(module, CPU.model_builder(machine)), tvm.cpu())["main"]

    def run(inputs: dict[str, np.ndarray]) -> list[Any]:
        results = main(*(tvm.runtime.tensor(inputs[entry.name]) for entry in model.graph.input))
        return [results] if len(model.graph.output) == 1 else list(results)

    return run


def judge(case: Case) -> tuple[str, str] | None:
    """Returns the outcome and its detail, or None if ONNX Runtime does not pass the case."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.onnx")
        onnx.save(case.model, path)
        try:
            if difference(_reference(path, case), case.expected):
                return None
        except Exception:  # ONNX Runtime's errors share no base class.
            return None
        try:
            problem = difference(compiled(path)(case.inputs), case.expected)
        except InputError as error:
            return REFUSED, str(error).removeprefix(f"{path}: ")
        except Exception as error:
            return CRASHED, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return (WRONG, problem) if problem else (RIGHT, "")


def _reference(path: Path, case: Case) -> list[Any]:
    try:
        model = load_model(path, {})  # This brings a new opset down to one that it loads.
    except InputError:
        model = case.model
    return list(open_session(model.SerializeToString(), 1).run(None, case.inputs))


def judged_apart(cases: Sequence[Case]) -> Iterator[tuple[str, str] | None]:
    """Judges the cases in another process, and starts a new one when it crashes or hangs."""
    context = multiprocessing.get_context("fork")
    done = 0

    def work(pipe: Connection) -> None:
        for case in cases[done:]:
            pipe.send(judge(case))

    while done < len(cases):
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=work, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        with suppress(EOFError):
            while ours.poll(_LIMIT_S):
                yield ours.recv()
                done += 1
        process.kill()
        process.join()
        if done < len(cases):
            yield CRASHED, f"exit status {process.exitcode}"
            done += 1


def summary(cases: Sequence[Case], outcomes: Mapping[str, str]) -> dict[str, Any]:
    """Counts the outcomes of all cases, of the usual ones, and of each operator's usual ones."""

    def counted(some: Iterable[Case]) -> dict[str, int]:
        counts = Counter(outcomes[case.name] for case in some)
        return {outcome: counts[outcome] for outcome in OUTCOMES}

    judged = [case for case in cases if case.name in outcomes]
    usual = [case for case in judged if case.is_usual]
    by_operator = defaultdict(list)
    for case in usual:
        if case.operator:
            by_operator[case.operator].append(case)
    return {
        "counts": counted(judged),
        "usual": counted(usual),
        "operators": {
            operator: {"cases": len(own), "right": counted(own)[RIGHT]}
            for operator, own in sorted(by_operator.items())
        },
        "faults": {name: found for name, found in outcomes.items() if found in (WRONG, CRASHED)},
    }


def main() -> None:
    from onnx.backend.test.case.node import collect_testcases

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    arguments = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    cases = [case for case in cases_of(tests) if re.search(arguments.only, case.name)]
    outcomes = {}
    for case, judged in zip(cases, judged_apart(cases), strict=True):
        if judged:
            outcome, detail = judged
            outcomes[case.name] = outcome
            if outcome != RIGHT:
                print(f"{outcome:8}{case.name}: {detail}", flush=True)
    result = summary(cases, outcomes)
    for key, label in (("counts", "all cases"), ("usual", "usual cases")):
        counts = result[key]
        share = counts[RIGHT] / max(1, sum(counts.values()))
        listed = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        print(f"{label}: {listed} ({share:.1%} right)")
    if not arguments.only:
        raw.save("conformance", result, ["onnx"])
    sys.exit(bool(result["faults"]))


if __name__ == "__main__":
    main()
