"""Runs candidates in a process of their own: a line of JSON in, a line of JSON out."""

import json
import sys
from collections.abc import Callable

from autosched.devices.machine import Machine, device_of
from autosched.devices.precision import LOOSEST
from autosched.errors import AutoschedError
from autosched.measure.measurer import Measurer, describe
from autosched.measure.protocol import Request
from autosched.system.children import open_replies


def serve(open_measurer: Callable[..., Measurer]) -> None:
    """Replies to each request. The first line holds the machine, and the measurer's arguments."""
    replies = open_replies()
    greeting = json.loads(sys.stdin.readline())
    machine = Machine(device_of(greeting["device"]), greeting["threads"], LOOSEST)
    try:
        measurer = open_measurer(machine, **greeting["arguments"])
    except AutoschedError as error:
        sys.exit(str(error))
    print("{}", file=replies)
    for line in sys.stdin:
        try:
            reply = Request.from_dict(json.loads(line)).reply_of(measurer)
        except AutoschedError as error:
            reply = {"error": str(error)}
        except Exception as error:
            reply = {"error": describe(error)}
        print(json.dumps(reply), file=replies)
