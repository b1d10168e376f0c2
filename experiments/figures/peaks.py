"""Makes the tables that set a speed beside the machine's FMA peak."""

from collections.abc import Mapping

import numpy as np

from experiments.figures.races import TITLES
from experiments.race import ALL_CORES, ONE_CORE
from experiments.raw import Result, Rows

THREAD_COUNTS = (1, 2)
HANDOVER = "handover"
HANDOVERS = 40_000  # One call of that probe passes a cache line so often.

_NEAR_NS = 130  # Cores that share their last cache pass a line faster than this.
_LEAST_ROUNDS = 7


def with_threads(contender: str, threads: int) -> str:
    return f"{contender} on {threads}"


def dense_rows(result: Result) -> Rows:
    return [
        {
            "layer": row["kernel"],
            "FMA peak, GFLOPS": f"{row['peak_gflops']:.0f}",
            "with `--no-winograd`": f"{row['gflops']['plain'] / row['peak_gflops']:.0%}",
            "with Strassen's algorithm": f"{row['gflops']['strassen'] / row['peak_gflops']:.0%}",
        }
        for row in result["rows"]
    ]


def two_thread_rows(result: Result) -> Rows:
    """Returns a row for the rounds in which the cores were near, and one for the others."""
    rows = []
    for race in result["races"]:
        series = race["ms"] | race["peak_gflops"]
        rounds = {name: np.array(values) for name, values in series.items()}
        rounds[HANDOVER] = rounds[HANDOVER] * 1e6 / HANDOVERS
        is_near = rounds[HANDOVER] < _NEAR_NS
        for chosen in (is_near, ~is_near):
            if chosen.sum() >= _LEAST_ROUNDS:
                some = {name: values[chosen] for name, values in rounds.items()}
                rows.append(_two_thread_row(race["name"], some))
    return rows


def _two_thread_row(name: str, rounds: Mapping[str, np.ndarray]) -> dict[str, str]:
    one, two = (rounds[with_threads("autosched", n)] for n in THREAD_COUNTS)
    peer_one, peer_two = (rounds[with_threads("ONNX Runtime", n)] for n in THREAD_COUNTS)
    return {
        "model": TITLES.get(name, name),
        "passing a cache line, ns": f"{np.median(rounds[HANDOVER]):.0f}",
        "rounds": str(len(one)),
        "one thread, ms": f"{np.median(one):.2f}",
        "two threads, ms": f"{np.median(two):.2f}",
        "gain": f"{np.median(one / two):.2f}x",
        "ONNX Runtime's gain": f"{np.median(peer_one / peer_two):.2f}x",
        "the peak's gain": f"{np.median(rounds[ALL_CORES] / rounds[ONE_CORE]):.2f}x",
    }
