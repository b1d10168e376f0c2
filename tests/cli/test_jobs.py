"""Tries background jobs as a user would."""

import json
import os
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.models import residual_net
from tests.support import SMALL, autosched, listed_kernels, stored_trials, wait_for, write_list


@pytest.fixture(autouse=True)
def leave_no_job(no_tracker):
    yield
    autosched("stop")


def detach(*arguments):
    done = autosched("tune", *arguments, "--detach", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def statuses():
    return {kernel["status"] for kernel in listed_kernels(autosched("status", "--json"))}


def mark_finals(*, busy):
    """Overrules what the finals saw, which depends on the other tests that were running."""
    with closing(sqlite3.connect("kernels.db")) as db, db:
        db.execute("UPDATE verdicts SET busy = ?", [busy])


def test_detach_stop_kill_and_resume():
    endless = [write_list(SMALL), "--trials", 100_000, "--no-early-stop"]
    first, second = detach(*endless), detach(*endless)
    assert (first["started"], first["kernels"][0]["status"]) == (True, "submitted")
    assert (second["started"], second["jobs"]) == (False, first["jobs"])
    wait_for(lambda: len(stored_trials()) >= 2)
    assert statuses() == {"tuning"}
    assert "Stopped the job" in autosched("stop").stdout
    assert statuses() == {"interrupted"} and "No background job" in autosched("stop").stdout

    kept, (job,) = stored_trials(), detach(*endless)["jobs"]
    wait_for(lambda: len(stored_trials()) > len(kept))
    os.kill(job["pid"], signal.SIGKILL)
    wait_for(lambda: statuses() == {"interrupted"})

    ending = ["list.txt", "--trials", trials := len(stored_trials()) + 2, "--no-early-stop"]
    assert detach(*ending)["started"]
    assert f"/{trials}" in autosched("status", "--watch").stdout.rpartition("completed")[2]
    mark_finals(busy=False)
    assert not detach(*ending)["started"]
    after = stored_trials()
    assert after[: len(kept)] == kept and len({row[:2] for row in after}) == len(after) == trials
    mark_finals(busy=True)
    wait_for(lambda: detach(*ending)["started"])  # The last job may still be closing.


def test_compile_during_a_job_says_so_or_waits():
    detach(model := residual_net(), "--trials", 100_000, "--no-early-stop")
    wait_for(lambda: len(stored_trials()) >= 8)
    during = autosched("compile", model, "--no-check")
    assert during.returncode == 0 and "using the best schedules so far" in during.stderr
    autosched("stop")
    detach(model, "--trials", 2)
    after = autosched("compile", model, "--no-check", "--wait", "--strict")
    assert after.returncode == 0 and "so far" not in after.stderr


def test_bad_input_is_refused_before_a_job_starts():
    done = autosched("tune", write_list(SMALL), "--detach", "--prior", "absent.txt")
    assert done.returncode == 2 and "absent.txt" in done.stderr and not statuses()
