"""Runs the kernels that TVM launches in the emulator, through tests/compile/cuda_13.c.

The doubles of the driver and of NVRTC must be on the path, so that a module's image is its text.
A graph holds its launches with their addresses, as a real one does. `events` lists each kernel
that was launched alone, and `graph` for each replay.
"""

import ctypes
import traceback
from functools import cache, partial

from cuda.bindings import driver

from tests.emulator import Emulated

events = []

_emulated = cache(lambda text: Emulated(text.decode(), optimize=True))
_graphs, _recording = {}, []
_Arguments = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))


def _callback(*types):
    """Makes a C function, in which an exception becomes an error's code."""

    def wrap(function):
        def checked(*arguments):
            try:
                function(*arguments)
            except Exception:
                traceback.print_exc()
                return 1
            return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *types)(checked)

    return wrap


def _run(kernels, name, sizes, pointers):
    grid, block, shared_bytes = sizes[:3], sizes[3:6], sizes[6]
    assert kernels.launch(grid, block, pointers, dynamic_bytes=shared_bytes, name=name) >= 0
    driver.pass_time(driver.kernel_ms(block))


@_callback(ctypes.c_char_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint), _Arguments)
def _on_launch(text, name, sizes, arguments):
    kernels, name = _emulated(text), name.decode()
    pointers = [arguments[place][0] for place in range(kernels.parameter_count(name))]
    launch = partial(_run, kernels, name, sizes[:7], pointers)
    if _recording:
        _graphs[_recording[0]].append(launch)
    else:
        events.append(name)
        launch()


@_callback(ctypes.c_char_p, ctypes.c_long)
def _on_graph(step, graph):
    if step == b"begin":
        _graphs[graph], _recording[:] = [], [graph]
    elif step == b"end":
        _recording.clear()
    else:
        events.append("graph")
        for launch in _graphs[graph]:
            launch()


for _name in ("libcuda.so.1", "libcudart.so.13"):
    _library = ctypes.CDLL(_name)
    for _hook, _function in (("on_launch", _on_launch), ("on_graph", _on_graph)):
        ctypes.c_void_p.in_dll(_library, _hook).value = ctypes.cast(
            _function, ctypes.c_void_p
        ).value
