"""A GPU schedule for any TVM function that no template serves."""

from typing import Any

import tvm
from tvm.s_tir import dlight

from autosched.devices.machine import Machine


def schedule_generically(function: Any, machine: Machine) -> Any:
    """By TVM's own rules for GPUs, of which the last takes any function."""
    rules = dlight.gpu.GeneralReduction(), dlight.gpu.Fallback()
    with tvm.target.Target(machine.device.tvm_target):
        return dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": function}))["main"]
