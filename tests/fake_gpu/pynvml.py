"""Stands in for NVML.

$FAKE_GPU_STATES gives each GPU, by its number, any of `pids`, `load` and `slowdowns`.
"""

import json
import os
from types import SimpleNamespace


class NVMLError(Exception):
    pass


class NVMLError_NotSupported(NVMLError):
    pass


def nvmlInit():
    pass


def nvmlDeviceGetHandleByPciBusId(bus_id):
    ordinal = int(bus_id.split(":")[1], 16)
    return json.loads(os.environ.get("FAKE_GPU_STATES", "{}")).get(str(ordinal), {})


def nvmlDeviceGetMigMode(card):
    raise NVMLError_NotSupported


def nvmlDeviceGetComputeRunningProcesses(card):
    return [SimpleNamespace(pid=pid) for pid in card.get("pids", [])]


def nvmlDeviceGetUtilizationRates(card):
    return SimpleNamespace(gpu=card.get("load", 0))


def nvmlDeviceGetCurrentClocksEventReasons(card):
    return card.get("slowdowns", 0)
