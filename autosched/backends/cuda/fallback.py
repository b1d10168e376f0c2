"""Gives a GPU schedule to any TVM function that no template serves."""

from typing import Any

import tvm
from tvm.s_tir import dlight

from autosched.devices.machine import Machine
from autosched.spaces.nans import with_nans_kept


def schedule_generically(function: Any, machine: Machine) -> Any:
    """Schedules a function by TVM's own rules for GPUs, of which the last takes any function."""
    rules = dlight.gpu.GeneralReduction(), dlight.gpu.Fallback()
    # TVM shares a reduction among threads only if it knows the function that combines it.
    function = with_nans_kept(function, in_reductions=False)
    with tvm.target.Target(machine.device.tvm_target):
        return dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": function}))["main"]
