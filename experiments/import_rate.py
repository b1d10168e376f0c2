"""Imports the public logs into a new DB, and reports the rate, the memory and what was left out."""

import json
from collections import Counter
from pathlib import Path

from autosched.formats.logs.files import find_logs, read_rows
from autosched.formats.logs.readers import read_timed
from autosched.formats.logs.record import SkippedError
from experiments.common import arguments, fresh_folder, run_command
from experiments.corpus import FOLDERS, add_corpus_argument


def skipped_valid(folder: Path) -> tuple[int, Counter[str]]:
    """Of the records that have a time: how many can be read, and why the others cannot."""
    read, skipped = 0, Counter[str]()
    for file in find_logs([folder])[0]:
        for _, row in read_rows(file):
            try:
                read += bool(read_timed(row)[1].samples_ms)
            except SkippedError as reason:
                result = row.get("r") or row["result"] if isinstance(row, dict) else [row[1][1], 0]
                if isinstance(result[0], list) and result[1] == 0 and max(result[0]) < 1e8:
                    skipped[str(reason)] += 1
    return read, skipped


def main() -> None:
    parser = arguments(__doc__)
    add_corpus_argument(parser)
    options = parser.parse_args()
    work, lines, seconds, peak = fresh_folder(options.work / "import"), 0, 0.0, 0
    for device, folders in FOLDERS.items():
        run = run_command(
            work, "import", *(options.corpus.resolve() / f for f in folders), "--device", device
        )
        report = run.result
        lines += report["imported"] + report["duplicates"]
        seconds, peak = seconds + run.wall_s, max(peak, run.peak_bytes)
        print(
            device,
            json.dumps(
                {key: report[key] for key in ("imported", "duplicates", "failures", "lossy")}
            ),
        )
    size = (work / "kernels.db").stat().st_size
    print(
        f"{lines:,} records at {lines / seconds:,.0f} a second; {peak / 1e6:.0f} MB at the peak; "
        f"a DB of {size / 1e6:.0f} MB"
    )
    found = [
        skipped_valid(options.corpus / folder) for folders in FOLDERS.values() for folder in folders
    ]
    print(
        f"with a time: {sum(read for read, _ in found):,} read; "
        f"skipped {dict(sum((s for _, s in found), Counter()))}"
    )


if __name__ == "__main__":
    main()
