"""Makes the tables about operators that have no template."""

import math
from statistics import geometric_mean, mean, median

from experiments.raw import Result, Rows

STOCK, THIRD, EQUAL = "MetaSchedule", "a third of the time", "equal time"
UNPACKED = "a third, without packings"


def race_rows(result: Result) -> Rows:
    """Returns a row for each operator, and one for all. Each figure is a geometric mean."""
    groups = {run["operator"]: [run["operator"]] for run in result["runs"]}
    rows = []
    for name, chosen in (groups | {"all": list(groups)}).items():
        runs = [run for run in result["runs"] if run["operator"] in chosen]
        their_s = geometric_mean(run["tuning"][STOCK]["wall_s"] for run in runs)
        their_ms = geometric_mean(median(run["race"]["ms"][STOCK]) for run in runs)
        row = {
            "operator": name.replace("_", " "),
            "searches": str(len(runs)),
            "MetaSchedule, s": f"{their_s:.0f}",
            "its kernel, ms": f"{their_ms:.3f}",
        }
        for who in (THIRD, EQUAL, UNPACKED):
            our_s = geometric_mean(run["tuning"][who]["wall_s"] for run in runs)
            our_ms = geometric_mean(median(run["race"]["ms"][who]) for run in runs)
            row[f"given {who}"] = f"{their_ms / our_ms:.2f}x ({our_s / their_s:.2f})"
        rows.append(row)
    return rows


def moved_rows(result: Result) -> Rows:
    """Returns the median trials of each operator's moves, and of all. A miss is infinite."""
    groups = {row["operator"]: [row["operator"]] for row in result["rows"]}
    rows = []
    for name, chosen in (groups | {"all": list(groups)}).items():
        row = {"operator": name.replace("_", " ")}
        for move in dict.fromkeys(each["move"] for each in result["rows"]):
            own = [r for r in result["rows"] if r["operator"] in chosen and r["move"] == move]
            for start in ("cold", "transfer"):
                needed = median(each[start] or math.inf for each in own)
                cell = f"{needed:g}" if needed < math.inf else f"over {result['budget']}"
                row[f"{move}, {start}"] = cell
        rows.append(row)
    return rows


def sketched_template_rows(result: Result) -> Rows:
    def speed(ms: dict[str, float], way: str) -> str:
        return f"{ms['templates'] / ms[way]:.2f}x" if way in ms else "no contest"

    return [
        {
            "kernel": row["kernel"],
            "templates alone, ms": f"{row['ms']['templates']:.3f}",
            "sketches alone": speed(row["ms"], "sketches"),
            "competing": speed(row["ms"], "both"),
        }
        for row in result["rows"]
    ]


def prior_rows(result: Result) -> Rows:
    """Returns the mean speed of each ranking's first picks, over the best of their search."""
    return [
        {
            "ranked by": ranking,
            "top-1": f"{mean(row[key][0] for row in result['rows']):.2f}",
            "top-5": f"{mean(row[key][-1] for row in result['rows']):.2f}",
        }
        for key, ranking in (("estimate", "the estimate"), ("prior", "a prior from the others"))
    ]
