"""Marks rows that run on this CPU as never having run, so that the real probe checks them."""

from dataclasses import replace
from functools import cache

import pytest

from autosched.backends.cpu import dot_instructions, instruction_check
from autosched.backends.registry import spaces_for
from autosched.devices.host import detect_cpu, local_machine
from autosched.devices.machine import Machine
from autosched.workloads.quantized import Quantized
from tests.backends.instruction_cases import ALIGNED, PADDED, cpu_for, rows
from tests.digests.cases import WORKLOADS

pytestmark = pytest.mark.skipif(detect_cpu().arch == "neon", reason="runs x86 instructions")


@pytest.fixture
def never_run(monkeypatch, tmp_path):
    """Returns what marks the named rows alone. The process's own verdicts are kept aside."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def mark(*names):
        table = [replace(d, has_run=d.name not in names) for d in dot_instructions.DOT_INSTRUCTIONS]
        monkeypatch.setattr(dot_instructions, "DOT_INSTRUCTIONS", table)
        fresh = cache(instruction_check.verdicts_here.__wrapped__)
        monkeypatch.setattr(instruction_check, "verdicts_here", fresh)

    return mark


def verdicts():
    return {dot.name: passes for dot, passes in instruction_check.verdicts_here().items()}


def test_a_row_that_fails_is_left_out_and_the_others_stay(never_run, monkeypatch, caplog):
    causes = {
        "fma": "it did not finish",
        "pmaddwd": "its result differs",
        "pmaddwd on byte weights": "it crashed (Illegal instruction)",
    }
    never_run(*causes, "pmaddwd crossed")
    monkeypatch.setattr(instruction_check, "_PROBE", "tests.backends.faulty_probe")
    assert verdicts() == dict.fromkeys(causes, False) | {"pmaddwd crossed": True}
    for (name, cause), message in zip(causes.items(), caplog.messages, strict=True):
        assert message.startswith(f"{name} fails its check")
        assert cause in message

    machine = Machine(replace(detect_cpu(), features=frozenset()), 1)
    for space in spaces_for(Quantized(operation=PADDED), machine):
        names = {dot.name for dot in space.instructions.values()}
        assert "pmaddwd crossed" in names
        assert not names & causes.keys()
        assert not space.withheld


def test_a_probe_that_is_blocked_is_given_up(never_run, monkeypatch, tmp_path, caplog):
    never_run("pmaddwd")
    (tmp_path / "blocked_probe.py").write_text("import time; time.sleep(30)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(instruction_check, "_PROBE", "blocked_probe")
    monkeypatch.setattr(instruction_check, "_MOST_WAIT_S", 0.2)
    assert verdicts() == {"pmaddwd": False}
    assert "did not finish" in caplog.text


def test_a_row_that_cannot_be_checked_here_is_never_a_default(monkeypatch):
    monkeypatch.setattr(instruction_check, "verdicts_here", dict)
    for dot in rows("avx2", "avx512"):
        if dot.is_integer and not dot.has_run:
            spaces = spaces_for(Quantized(operation=PADDED), Machine(cpu_for(dot), 1))
            assert dot.name in spaces[0].withheld
            for space in spaces:
                for schedule in (space.default, *space.starting_points):
                    assert space.instruction(schedule).has_run


def test_only_low_precision_starts_the_probe(never_run, monkeypatch):
    never_run("pmaddwd")
    probed = []
    monkeypatch.setattr(instruction_check, "_probe", lambda rows: (probed.append(rows) or rows, ""))
    for workload in filter(lambda each: each.is_float32, WORKLOADS):
        for space in spaces_for(workload, local_machine(1)):
            space.program(space.default)
    assert not probed
    for space in spaces_for(Quantized(operation=ALIGNED), local_machine(1)):
        space.program(space.default)
    assert len(probed) == 1


def test_a_pass_is_remembered_for_later_processes_with_the_same_rows(never_run, monkeypatch):
    probed = []

    def passing(numbers):
        probed.append(numbers)
        return numbers, ""

    monkeypatch.setattr(instruction_check, "_probe", passing)
    for names in (["pmaddwd"], ["pmaddwd"], ["pmaddwd", "fma"]):
        never_run(*names)
        assert verdicts() == dict.fromkeys(names, True)
    assert list(map(len, probed)) == [1, 2]
