"""A test double of NVRTC. Its cubin is the text itself, which the driver's double emulates."""

from cuda.bindings.driver import OK, Status, planted


def nvrtcVersion():
    return OK, 0, 0


def nvrtcGetSupportedArchs():
    return OK, [70, 80, 90]


def nvrtcCreateProgram(source, *_):
    return OK, source + b"\0"


def nvrtcCompileProgram(program, *_):
    return (Status.ERROR_COMPILATION if planted(program[:-1]) == "build_error" else OK,)


def nvrtcGetProgramLogSize(program):
    return OK, 0


def nvrtcGetProgramLog(program, buffer):
    return (OK,)


def nvrtcGetCUBINSize(program):
    return OK, len(program)


def nvrtcGetCUBIN(program, buffer):
    buffer[:] = program
    return (OK,)


def nvrtcDestroyProgram(program):
    return (OK,)
