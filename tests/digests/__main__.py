"""Records the digests of new templates and versions, the feature sums and the models' lines."""

import argparse
import contextlib
import json
import tempfile

from tests.digests import fingerprints
from tests.digests.cases import MODELS


def record(name, values):
    (fingerprints.FOLDER / f"{name}.json").write_text(json.dumps(values, indent=1) + "\n")


def changed_under_its_version(old, new):
    shared = old["digests"].keys() & new["digests"].keys()
    changed = any(old["digests"][case] != new["digests"][case] for case in shared)
    return changed and old["version"] == new["version"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--same-version",
        nargs="+",
        default=[],
        metavar="TEMPLATE",
        help="Templates that only change a hint to the compiler, or correct a wrong result.",
    )
    allowed = parser.parse_args().same_version
    templates = fingerprints.spaces_by_template()
    code = {template: fingerprints.code_digests(template) for template in templates}
    for template, old in fingerprints.recorded("code").items():
        is_checked = template in code and template not in allowed
        if is_checked and changed_under_its_version(old, code[template]):
            parser.error(f"{template} has changed; raise its version, or pass --same-version")
    features = {template: fingerprints.feature_sums(template) for template in templates}
    for template, old in fingerprints.recorded("features").items():
        if list(features.get(template, old))[: len(old)] != list(old):
            parser.error(
                "a feature set may only gain columns at its end; model files name the others"
            )
    record("code", code)
    record("features", features)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        record("lines", {model: fingerprints.model_lines(model) for model in MODELS})


if __name__ == "__main__":
    main()
