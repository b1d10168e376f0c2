"""Makes the small tables: compiling, CUDA builds, and what the tuner's own parts cost."""

from statistics import mean

from experiments.figures.races import error_text
from experiments.raw import Result, Rows


def whole_model_rows(result: Result) -> Rows:
    return [
        {
            "model": row["model"],
            "speed over ONNX Runtime": f"{row['speed']:.2f}x",
            "error": error_text(row["error"]),
        }
        for row in result["rows"]
    ]


def cuda_build_rows(result: Result) -> Rows:
    return [
        {
            "template": row["template"],
            "schedules": row["schedules"],
            "built": str(row["built"]),
            "over a limit": str(row["over_a_limit"]),
            "spill registers": str(row["spill"]),
            "median CPU time, s": f"{row['median_cpu_s']:.2f}",
        }
        for row in result["rows"]
    ]


def tensor_core_default_rows(result: Result) -> Rows:
    return [
        {
            "kernels": row["kernels"],
            "precision": row["precision"].upper(),
            "built": str(row["built"]),
            "most registers": str(row["registers"]),
            "spill": str(row["spills"]),
            "bank conflicts": f"{row['conflicts']:,} in {row['phases']:,} accesses",
        }
        for row in result["rows"]
    ]


def tensor_core_loop_rows(result: Result) -> Rows:
    return [
        {
            "precision": row["precision"].upper(),
            "for": row["arch"],
            "`mma`": str(row["mma"]),
            "shared loads": str(row["shared_loads"]),
            "`mma` for each load": f"{row['mma'] / row['shared_loads']:.1f}",
            "all instructions": str(row["instructions"]),
            "barriers": str(row["barriers"]),
            "registers": str(row["registers"]),
        }
        for row in result["rows"]
    ]


def trial_cost_rows(result: Result) -> Rows:
    costs = ", ".join(f"{seconds:.3f}" for seconds in result["s_a_trial"])
    what = f"A trial of one kernel, in each {result['stretch']} trials in turn"
    return _rows({f"{what}, with {_threads(result)}": f"{costs} s"})


def ranking_rate_rows(result: Result) -> Rows:
    return _rows(
        {
            f"Featurizing and ranking {kind.upper()} candidates": f"{round(rate, -3):,.0f} a second"
            for kind, rate in result["a_second"].items()
        }
    )


def borrowing_rows(result: Result) -> Rows:
    slowdowns = result["over_tuned"].values()
    what = f"A listed kernel that is left out of the DB, with {_threads(result)}"
    figure = f"{mean(slowdowns):.2f}x the tuned time on average, {max(slowdowns):.2f}x at worst"
    return _rows({what: figure})


def import_rate_rows(result: Result) -> Rows:
    rate = round(result["a_second"], -3)
    skipped = sum(result["timed_but_skipped"].values())
    return _rows(
        {
            f"Importing {result['records']:,} records of the public logs": (
                f"{rate:,.0f} a second, in {result['peak_bytes'] / 1e6:.0f} MB"
            ),
            "Those of the logs' records that have a time": (
                f"{result['timed_and_read']:,} read, {skipped:,} skipped"
            ),
        }
    )


def large_db_rows(result: Result) -> Rows:
    figures = {}
    for row in result["rows"]:
        db = f"{result['trials']:,} filler trials of {row['kernels']:,} kernels"
        figures[f"`status` on {db}"] = f"{row['status_s']:.2f} s"
        figures[f"Opening {db} for one look-up"] = (
            f"{row['tuned_ms']:.1f} ms if tuned, {row['borrowed_ms']:.1f} ms if borrowed"
        )
    return _rows(figures)


def antares_server_rows(result: Result) -> Rows:
    names = {
        "submit": "Submit",
        "poll": f"Poll, with {result['queued']:,} expressions queued",
        "fetch": "Fetch of a kernel that is being tuned",
        "predicted fetch": "First fetch of a predicted kernel of ResNet-50",
    }
    return [
        {
            "request": name,
            "count": f"{row['requests']:,}",
            "median ms": f"{row['median']:.1f}",
            "99th percentile": f"{row['p99']:.1f}",
            "slowest": f"{row['most']:.1f}",
        }
        for key, name in names.items()
        for row in [result["ms"][key]]
    ]


def scaling_rows(result: Result) -> Rows:
    return [
        {
            "workers": str(row["workers"]),
            "measurements a second": f"{row['a_second']:.2f}",
            "share of the most possible": f"{row['a_second'] / row['workers']:.0%}",
            f"best found after {result['trials']} trials a kernel": f"{row['best']:.3f}",
            "the same with one worker": f"{result['best_alone']:.3f}",
        }
        for row in result["rows"]
    ]


def _rows(figures: dict[str, str]) -> Rows:
    return [{"what": what, "figure": figure} for what, figure in figures.items()]


def _threads(result: Result) -> str:
    return "1 thread" if result["threads"] == 1 else f"{result['threads']} threads"
