import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.report.comparison import compare
from autosched.report.comparison_text import comparison_text, headline
from tests.db.tuned import command, tune_list
from tests.report.test_page import Page
from tests.support import LARGE, POINTWISE, SMALL

STEADY = json.dumps({"tuned": [1.0, 1.01, 0.99] * 5})


@pytest.fixture
def new(connection):
    """Returns a DB of which old.db is a copy."""
    tune_list(connection, "a.txt", {SMALL: 1, LARGE: 1})
    connection.query(
        """UPDATE verdicts SET tuned_ms = 1, default_ms = 2, library_ms = 4, samples_ms = ?,
        cache_mode = 'warm'""",
        [STEADY],
    )
    shutil.copy("kernels.db", "old.db")
    return connection


def compared_after(new, change):
    new.query(f"UPDATE verdicts SET {change} WHERE kernel_id = 1")
    with closing(Connection(Path("old.db"), create=False)) as old:
        return compare(Store(new), Store(old))


@pytest.mark.parametrize(
    ("times", "views", "factor", "finding"),
    [
        ((1.05, 2, 4), [1.05, 1.05, 1.05], 1.05, "no slower"),
        ((1.5, 3, 6), [1.5, 1, 1], 1, "no slower"),
        ((1.5, 2, 4), [1.5, 1.5, 1.5], 1.5, "slower"),
        ((1.5, 3, 4), [1.5, 1, 1.5], 1.5, "slower"),
        ((1.5, 3, "NULL"), [1.5, 1], 1, "too noisy to tell"),
    ],
    ids=["noise", "drift", "a worse schedule", "a worse template", "either, with no library"],
)
def test_the_factor_follows_from_the_figures(new, times, views, factor, finding):
    found = compared_after(new, "tuned_ms = {}, default_ms = {}, library_ms = {}".format(*times))
    small, large = found.kernels
    assert list(small.views.values()) == pytest.approx(views)
    assert small.slowdown == pytest.approx(factor)
    assert (small.finding, large.finding) == (finding, "no slower")
    assert len(found.slower) == (finding == "slower")
    assert "1 of 2 have the very same record" in comparison_text(found)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("""samples_ms = '{"tuned": [1, 1, 1]}'""", "the new time has 3 samples"),
        ("""samples_ms = '{"tuned": [1, 2, 0.5, 1, 3, 0.6]}'""", "the samples scatter"),
        ("busy = 1", "busy machine"),
        ("cache_mode = 'cold'", "the caches were warm, and are now cold"),
        ("tuned_ms = 3, default_ms = 6, library_ms = 12", "differs by 3.0x"),
    ],
)
def test_doubtful_timings_get_no_all_clear(new, change, cause):
    found = compared_after(new, change)
    assert (found.too_noisy, found.slower) == (1, [])
    assert headline(found).startswith("1 of 2 kernels are too noisy to tell")
    assert cause in comparison_text(found) and "0 of 2" not in comparison_text(found)


def test_every_kernel_is_in_the_terminal_the_json_and_the_page(new):
    command("forget", LARGE.name, "--yes")
    tune_list(new, "b.txt", {POINTWISE: 1})
    new.query("UPDATE verdicts SET tuned_ms = 1.75 WHERE kernel_id = 1")
    with closing(Connection(Path("old.db"), create=False)) as old:
        text = comparison_text(compare(Store(new), Store(old)))
    done = command("report", "--compare", "old.db", "--json")
    found = json.loads(done.stdout)["comparison"]
    assert (done.exit_code, found["compared"], len(found["missing"])) == (1, 1, 1)
    assert [(k["old_ms"], k["new_ms"], k["slowdown"]) for k in found["slower"]] == [(1, 1.75, 1.75)]
    findings = ["slower", "only in the old DB", "only in the new DB"]
    assert [kernel["finding"] for kernel in found["kernels"]] == findings
    for shown in (text, Page("report.html").text):
        for words in ("1.000", "1.750", "1.75x", "the median of three views", *findings):
            assert words in shown
