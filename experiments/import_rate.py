"""Imports the public logs into a new DB, and reports the rate, the memory and what was left out."""

import time
from collections import Counter
from pathlib import Path
from typing import Any

from autosched.formats.logs.files import find_logs, read_rows
from autosched.formats.logs.readers import read_timed
from autosched.formats.logs.record import SkippedError
from experiments.common import arguments, fresh_folder, publish, run_command
from experiments.corpus import FOLDERS, add_corpus_argument

_FAILED_S = 1e8  # Tuners log a failure as a time that is at least this long.


def _has_time(row: Any) -> bool:
    """Tells whether a record of Ansor, AutoTVM or MetaSchedule was timed with no error."""
    if isinstance(row, dict):
        seconds, error, *_ = row.get("r") or row["result"]
    else:
        seconds, error = row[1][1], 0
    return isinstance(seconds, list) and error == 0 and max(seconds) < _FAILED_S


def skipped_valid(folder: Path) -> tuple[int, Counter[str]]:
    """Returns how many of the timed records can be read, and why the others cannot."""
    read = 0
    skipped = Counter[str]()
    logs, _ = find_logs([folder])
    for file in logs:
        for _, row in read_rows(file):
            try:
                read += bool(read_timed(row)[1].samples_ms)
            except SkippedError as reason:
                if _has_time(row):
                    skipped[str(reason)] += 1
    return read, skipped


def main() -> None:
    parser = arguments(__doc__)
    add_corpus_argument(parser)
    options = parser.parse_args()
    started = time.time()
    work = fresh_folder(options.work / "import")
    runs = []
    read = 0
    skipped = Counter[str]()
    for device, folders in FOLDERS.items():
        paths = [options.corpus.resolve() / folder for folder in folders]
        runs.append(run_command(work, "import", *paths, "--device", device))
        for readable, reasons in map(skipped_valid, paths):
            read += readable
            skipped += reasons
    records = sum(run.result["imported"] + run.result["duplicates"] for run in runs)
    rate = records / sum(run.wall_s for run in runs)
    result = {
        "records": records,
        "a_second": rate,
        "peak_bytes": max(run.peak_bytes for run in runs),
        "timed_and_read": read,
        "timed_but_skipped": skipped,
    }
    publish("import-rate", started, result, {"records a second": rate})


if __name__ == "__main__":
    main()
