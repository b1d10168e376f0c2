"""Stands in for NVRTC. Its cubin is the text itself, which the driver's double emulates."""

import os

from cuda.bindings.driver import OK, Status, planted

_LOG = b"ptxas info    : Used 32 registers\n"


def nvrtcVersion():
    return OK, int(os.environ.get("FAKE_GPU_NVRTC", 0)), 0


def nvrtcGetSupportedArchs():
    return OK, [70, 80, 90] if nvrtcVersion()[1] < 13 else [75, 80, 90]


def nvrtcCreateProgram(source, *_):
    return OK, source + b"\0"


def nvrtcCompileProgram(program, *_):
    return (Status.ERROR_COMPILATION if planted(program[:-1]) == "build_error" else OK,)


def nvrtcGetProgramLogSize(program):
    return OK, len(_LOG)


def nvrtcGetProgramLog(program, buffer):
    buffer[:] = _LOG
    return (OK,)


def nvrtcGetCUBINSize(program):
    return OK, len(program)


def nvrtcGetCUBIN(program, buffer):
    buffer[:] = program
    return (OK,)


def nvrtcDestroyProgram(program):
    return (OK,)
