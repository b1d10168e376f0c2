"""Makes the tables about the search: the samplers, transfer between devices, and the CPU prior."""

import math
from collections.abc import Mapping, Sequence
from statistics import mean, median
from typing import Any

import numpy as np

from experiments.raw import Result, Rows

_GOAL = 0.95
_RESAMPLES = 2000


def sampler_rows(result: Result) -> Rows:
    rows = []
    for row in result["rows"]:
        medians = {name: f"{median(n):g}" for name, n in row["trials"].items()}
        described = {"kernel": row["kernel"], "recorded on": row["recorded_on"]}
        rows.append({**described, "points": f"{row['points']:,}", **medians})
    return rows


def exhaustive_rows(result: Result) -> Rows:
    rows = []
    for sampler in result["goals"][0]["trials"]:
        row = {"sampler": sampler}
        for goal in result["goals"]:
            needed = median(count or math.inf for count in goal["trials"][sampler])
            points = f"{goal['points']} of {result['points']:,} points"
            column = f"trials to within {goal['within'] - 1:.0%} ({points})"
            row[column] = f"{needed:,g}" if needed < math.inf else f"over {result['budget']}"
        rows.append(row)
    return rows


def pair_rows(result: Result) -> Rows:
    """Returns a row for each space, and one for all. A pair's figures are medians over seeds."""
    spaces = {row["space"]: [row["space"]] for row in result["rows"]}
    rows = []
    for name, chosen in (spaces | {"all": list(spaces)}).items():
        pairs = [row for row in result["rows"] if row["space"] in chosen]
        cold, moved = (
            np.array([median(p[start]) for p in pairs]) for start in ("cold", "transfer")
        )
        worst = pairs[int(np.argmax(moved / cold))]
        rows.append(
            {
                "space": name,
                "pairs": str(len(pairs)),
                "trials, cold": f"{np.median(cold):g}",
                "with transfer": f"{np.median(moved):g}",
                "transfer over cold": f"{np.median(moved / cold):.3f}",
                "worst pair": f"{max(moved / cold):.2f}, {worst['source']} to {worst['target']}",
            }
        )
    return rows


def first_pick_rows(result: Result) -> Rows:
    (part,) = result["parts"]
    return [
        {"source": source, **_marks(part, found, "top-{}")}
        for source, found in part["sources"].items()
    ]


def replay_rows(result: Result) -> Rows:
    (part,) = result["parts"]
    return [
        {
            "source": source,
            **_marks(part, found, "after {}"),
            f"measurements to {_GOAL}": _measurements_to_goal(found["mean"]),
        }
        for source, found in part["sources"].items()
    ]


def other_target_rows(result: Result) -> Rows:
    rows = []
    for part in result["parts"]:
        kinds = np.array(part["kinds"])
        groups = {
            "in all": np.full(len(kinds), True),
            "depthwise": kinds == "depthwise",
            "dense": kinds == "dense",
        }
        for group, chosen in groups.items():
            row = {"target": part["target"], "kernels": f"{chosen.sum()} {group}"}
            for mark in part["sources"]["cold start"]["by_kernel"]:
                for source, found in part["sources"].items():
                    speeds = np.array(found["by_kernel"][mark])[chosen]
                    row[f"{source}, after {mark}"] = f"{speeds.mean():.3f}"
            rows.append(row)
    return rows


def cpu_prior_rows(result: Result) -> Rows:
    return [
        {"run": run, "time over the full tune's": f"{ratio:.2f}x"}
        for run, ratio in result["over_full_tune"].items()
    ]


def _marks(part: Mapping[str, Any], found: Mapping[str, Any], title: str) -> dict[str, str]:
    """Returns the speeds at each mark over all kernels, and then over those that are not 1x1."""
    larger = np.array(part["kinds"]) != "1x1"
    cells = {title.format(mark): _with_interval(x) for mark, x in found["by_kernel"].items()}
    for mark, speeds in found["by_kernel"].items():
        column = f"{title.format(mark)}, the {larger.sum()} that are not 1x1"
        cells[column] = f"{np.array(speeds)[larger].mean():.3f}"
    return cells


def _with_interval(by_kernel: Sequence[float]) -> str:
    """Returns the mean, and its 95% bootstrap interval over shapes."""
    resampled = np.random.default_rng(0).choice(by_kernel, (_RESAMPLES, len(by_kernel)))
    low, high = np.percentile(resampled.mean(axis=1), [2.5, 97.5])
    return f"{mean(by_kernel):.3f} ({low:.2f}-{high:.2f})"


def _measurements_to_goal(curve: Sequence[float]) -> str:
    reached = (count for count, speed in enumerate(curve, 1) if speed >= _GOAL)
    return str(next(reached, f"over {len(curve)}"))
