"""Fills the marked blocks of the docs with tables of the raw results.

A block is `<!-- table: NAME... -->`, any text, and `<!-- end -->`. Each name is a key below.
"""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from experiments import raw
from experiments.figures import (
    conformance,
    costs,
    low_precision,
    operators,
    peaks,
    races,
    searches,
    serving,
)
from experiments.raw import Result, Rows

PAGES = [raw.ROOT / name for name in ("README.md", "docs/operators.md", "docs/performance.md")]

# Each of these tables shows the one result that has the same name.
_OF_ONE: dict[str, Callable[[Result], Rows]] = {
    "antares-server": costs.antares_server_rows,
    "any-operator": operators.race_rows,
    "borrowing": costs.borrowing_rows,
    "conformance": conformance.count_rows,
    "cpu-prior": searches.cpu_prior_rows,
    "cuda-builds": costs.cuda_build_rows,
    "dense-peak": peaks.dense_rows,
    "exhaustive": searches.exhaustive_rows,
    "import-rate": costs.import_rate_rows,
    "large-db": costs.large_db_rows,
    "moved-operators": operators.moved_rows,
    "ranking-rate": costs.ranking_rate_rows,
    "samplers": searches.sampler_rows,
    "scaling": costs.scaling_rows,
    "sketch-prior": operators.prior_rows,
    "sketched-templates": operators.sketched_template_rows,
    "tensor-core-defaults": costs.tensor_core_default_rows,
    "tensor-core-loop": costs.tensor_core_loop_rows,
    "transfer-every-device": searches.first_pick_rows,
    "transfer-misleading": searches.replay_rows,
    "transfer-other-targets": searches.other_target_rows,
    "transfer-pairs": searches.pair_rows,
    "transfer-replay": searches.replay_rows,
    "transfer-top": searches.first_pick_rows,
    "trial-cost": costs.trial_cost_rows,
    "two-threads": peaks.two_thread_rows,
    "whole-models": costs.whole_model_rows,
}
# Each of these shows all the results that match a pattern.
_OF_MANY: dict[str, tuple[str, Callable[[list[Result]], Rows]]] = {
    "bf16-speed": ("bf16-*", low_precision.speed_rows),
    "bf16-times": ("bf16-*", low_precision.time_rows),
    "closest-kernels": ("benchmark-kernels-*", races.closest_kernel_rows),
    "int8-avx2-speed": ("int8-avx2-*", low_precision.speed_rows),
    "int8-avx2-times": ("int8-avx2-*", low_precision.time_rows),
    "int8-avx512-speed": ("int8-avx512-*", low_precision.speed_rows),
    "int8-avx512-times": ("int8-avx512-*", low_precision.time_rows),
    "int8-speed": ("int8-vnni-*", low_precision.speed_rows),
    "int8-times": ("int8-vnni-*", low_precision.time_rows),
    "metaschedule": ("metaschedule-*", races.metaschedule_rows),
    "serving-details": ("serving-*", serving.detail_rows),
    "serving-speed": ("serving-*", serving.speed_rows),
    "serving-times": ("serving-*", serving.time_rows),
    "speed": ("benchmark-*", races.speed_rows),
    "supported-operators": ("conformance", conformance.operator_rows),
    "times": ("benchmark-*", races.time_rows),
    "tuning": ("benchmark-*", races.tuning_rows),
}
_BLOCK = re.compile(r"(<!-- table: ([-\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def rows_of(name: str) -> Rows:
    results = list(results_of(name).values())
    return _OF_ONE[name](*results) if name in _OF_ONE else _OF_MANY[name][1](results)


def results_of(name: str) -> dict[str, Result]:
    """Returns the raw results behind a table, which must all come from one CPU."""
    pattern = name if name in _OF_ONE else _OF_MANY[name][0]
    results = raw.load(pattern)
    if not results:
        raise ValueError(f"the table {name} needs {raw.FOLDER / pattern}.json")
    cpus = {_cpu(result) for result in results.values()}
    if len(cpus) > 1:
        raise ValueError(
            f"{pattern}.json mix {' and '.join(sorted(cpus))}; measure the rest, or delete them"
        )
    return results


def markdown(rows: Rows) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0])]
    lines += [[row[column] for column in rows[0]] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def filled(page: Path) -> str:
    """Returns the page's text with every block made afresh."""

    def block(found: re.Match[str]) -> str:
        return f"{found[1]}\n{_block(found[2].split(), page)}\n\n{found[3]}"

    return _BLOCK.sub(block, page.read_text())


def _block(names: Sequence[str], page: Path) -> str:
    """Returns one table of all the names' rows, and under it where each came from."""
    rows: dict[object, dict[str, str]] = {}
    for name in names:
        for row in rows_of(name):
            # Studies of transfer repeat the rows that they are compared with.
            rows.setdefault(row.get("source", len(rows)), row)
    sources = ";\n".join(_source(name, page) for name in names)
    return f"{markdown(list(rows.values()))}\n\nRaw results: {sources}."


def _source(name: str, page: Path) -> str:
    results = results_of(name)
    newest = max(results.values(), key=lambda result: result["about"]["date"])
    about = newest["about"]
    if name in _OF_ONE:
        label, path = f"`{about['command']}`", raw.FOLDER / f"{name}.json"
    else:
        label, path = f"`{_OF_MANY[name][0]}.json`", raw.FOLDER
    link = f"[{label}]({os.path.relpath(path, page.parent)})"
    return f"{link} on {_cpu(newest)}, {about['date']}"


def _cpu(result: Result) -> str:
    return f"{result['about']['cpu']} ({result['about']['arch']})"
