"""Locates the public GPU logs. docs/importing.md names their sources and this layout."""

import argparse
from pathlib import Path

from experiments.raw import ROOT

FOLDERS = {
    "v100": ["rammer/v100", "roller/v100"],
    "k80": ["roller/k80"],
    "mi50": ["roller/mi50"],
    "a100": ["bennu/a100"],
    "rtx3080": ["bennu/rtx3080"],
}


def add_corpus_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--corpus", type=Path, default=ROOT.parent / "shared" / "corpus", metavar="DIR"
    )
