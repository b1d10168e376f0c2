"""Tunes one batch of a server's queue, as a child that holds the GPU for only so long."""

import json
import logging
import math
import pickle
import signal
import sys
from contextlib import suppress
from dataclasses import replace

from autosched.commands.inputs import Submitted
from autosched.commands.tune_request import TuneRequest, open_plan
from autosched.commands.tune_run import open_devices, run_request
from autosched.measure.measurer import describe
from autosched.system.children import open_replies
from autosched.workloads.lines import parse_line


def _tune(request: TuneRequest) -> dict[str, object]:
    """Returns nothing, or an error with the lines of the kernels that may have caused it."""
    try:
        without_kernels = replace(request, source=Submitted(()))
        with open_plan(without_kernels, print) as plan, open_devices(plan, math.inf):
            pass
    except Exception as error:
        return {"error": describe(error), "suspects": []}
    try:
        run_request(request, progress=True)
    except Exception as error:
        assert isinstance(request.source, Submitted)
        lines = request.source.lines
        named = [line for line in lines if parse_line(line).name in str(error)]
        return {"error": describe(error), "suspects": named or lines}
    return {}


def main() -> None:
    replies = open_replies()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("autosched").addHandler(handler)
    with suppress(KeyboardInterrupt):
        # Only the server that started this process writes to its standard input.
        print(json.dumps(_tune(pickle.load(sys.stdin.buffer))), file=replies)


if __name__ == "__main__":
    main()
