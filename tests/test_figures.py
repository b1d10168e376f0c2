"""The docs' tables and charts agree with the raw results, and the races are judged rightly."""

import json
import re
import shutil

import numpy as np
import pytest

from experiments import race, raw
from experiments.figures import charts, low_precision, races, tables

REGENERATE = "run `python -m experiments.figures`"


@pytest.fixture
def results(tmp_path, monkeypatch):
    """Puts a copy of the raw results in their place."""
    shutil.copytree(raw.FOLDER, tmp_path / "results")
    monkeypatch.setattr(raw, "FOLDER", tmp_path / "results")
    return raw.FOLDER


def edit(path, change):
    result = json.loads(path.read_text())
    change(result)
    path.write_text(json.dumps(result))


def a_race(count, ms, low_precision=()):
    precision = {who: "BF16" if who in low_precision else "float32" for who in ms}
    return {"count": count, "ms": ms, "precision": precision}


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_a_page_shows_its_raw_results(page):
    assert page.read_text() == tables.filled(page), REGENERATE


def test_every_chart_was_drawn_from_the_raw_results():
    assert {path.stem for path in charts.FOLDER.iterdir()} == charts.CHARTS.keys()
    assert [name for name in charts.CHARTS if not charts.is_current(name)] == [], REGENERATE


def test_every_raw_result_is_shown_and_says_where_it_is_from():
    text = "".join(page.read_text() for page in tables.PAGES)
    names = " ".join(re.findall(r"<!-- table: (.+) -->", text)).split()
    shown = {found for name in names for found in tables.results_of(name)}
    assert shown == raw.load("*").keys()
    for result in raw.load("*").values():
        assert result["about"].keys() >= {"command", "date", "cpu", "arch", "versions"}


def test_a_changed_result_outdates_its_table_and_its_chart(results):
    before = tables.rows_of("exhaustive")
    edit(results / "exhaustive.json", lambda r: r["goals"][0]["trials"].update(TPE=[7]))
    assert tables.rows_of("exhaustive") != before
    assert not charts.is_current("exhaustive")


def test_one_table_does_not_mix_two_cpus(results):
    for name, cpu in (("metaschedule-a-1", "One"), ("metaschedule-b-1", "Another")):
        path = raw.save(name, {})
        edit(path, lambda result, cpu=cpu: result["about"].update(cpu=cpu))
    with pytest.raises(ValueError, match=r"mix .*Another"):
        tables.rows_of("metaschedule")


def test_a_list_is_compared_with_the_fastest_float32_peer_of_each_kernel():
    first = {"autosched": [1], "A": [2, 2, 90], "B": [5], "C": [0.1]}
    second = {"autosched": [1], "A": [9], "B": [3], "C": [0.1]}
    result = {"races": [a_race(2, first, ["C"]), a_race(1, second, ["C"])]}
    assert races.fastest_peer_ms(result) == 2 * 2 + 3
    assert races.total_ms(result, "autosched") == 3


def test_an_int8_race_counts_a_wrong_peer_as_fastest_but_not_as_right():
    result = {
        "name": "resnet50",
        "precision": "int8",
        "threads": 1,
        "ms": {"autosched": [2, 4, 2], "wrong": [1, 2, 1], "right": [3, 6, 3]},
        "error": {"autosched": 0.03, "wrong": 1.3, "right": 0.02},
        "tuning": {"wall_s": 60},
    }
    cells = [row["ResNet-50"] for row in low_precision.speed_rows([result])]
    assert cells == ["0.50x", "0.50x", "1.50x", "1.50x", "60"]


def test_a_bf16_races_error_is_set_beside_that_of_the_peer_in_bf16():
    result = {
        "name": "resnet50",
        "precision": "bf16",
        "threads": 1,
        "ms": {"autosched": [2], "OpenVINO": [6], "OpenVINO as it comes": [3]},
        "error": {"autosched": 0.01, "OpenVINO": 1e-6, "OpenVINO as it comes": 0.02},
        "tuning": {"wall_s": 60},
    }
    cells = [row["ResNet-50"] for row in low_precision.speed_rows([result])]
    assert cells == ["1.50x", "1.50x", "0.50x", "60"]


def test_a_second_core_that_is_mostly_missing_shows_in_the_peak():
    least = 2 * race.LEAST_CORE_SHARE
    assert race.cores_seen([211, 205, 388], [182, 180, 181]) < least
    assert race.cores_seen([362, 200, 358], [182, 180, 181]) > least


@pytest.mark.parametrize("wrong", [1.01, np.nan])
def test_a_peer_with_a_wrong_output_is_refused(wrong):
    answers = {"peer": race.ContenderOutput(np.array([2.0, wrong]), "float32")}
    with pytest.raises(ValueError, match="peer is wrong"):
        race.check_answers(answers, np.array([2.0, 1.0]))


def test_a_lower_precision_has_its_error_recorded():
    answers = {"peer": race.ContenderOutput(np.array([2.0, 1.01]), "BF16")}
    checked = race.check_answers(answers, np.array([2.0, 1.0]))
    assert checked == {"precision": {"peer": "BF16"}, "error": {"peer": pytest.approx(0.005)}}
