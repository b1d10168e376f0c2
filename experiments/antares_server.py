"""Times the answers of `autosched serve` with 1,000 expressions queued, while it tunes them.

With no GPU it tunes over the driver's test double, whose emulator keeps a core busy.
"""

import json
import os
import re
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

from autosched.backends.registry import CUDA
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.kernel_list import read_kernel_list
from experiments.common import AUTOSCHED, RESNET50, arguments, fresh_folder, publish
from experiments.raw import ROOT

QUEUED = 1000

_STEPS = "100"
_POLLING_S = 60


def convolution(conv: Conv2d) -> str:
    """Returns the expression that NNFusion has for a convolution."""
    (top, left, _, _), (height, width) = conv.padding, conv.out_image
    row, column = f"-{top} + KH + HO * {conv.stride[0]}", f"-{left} + KW + WO * {conv.stride[1]}"
    bounds = f"{row} >= 0, {row} < {conv.image[0]}, {column} >= 0, {column} < {conv.image[1]}"
    statement = (
        f"output0[N, F, HO, WO] +=! input0[N, C, {row}, {column}].when([{bounds}], const(0.0)) "
        f"* input1[F, C, KH, KW] where HO in {height}, WO in {width};"
    )
    tensors = enumerate((conv.data, conv.weights))
    inputs = {f"input{n}": {"dtype": "float32", "shape": tensor.shape} for n, tensor in tensors}
    return f'- einstein_v2("{statement}", input_dict={json.dumps(inputs)})'


@contextmanager
def server(folder: Path, variables: Mapping[str, str], *flags: str) -> Iterator[str]:
    """Yields the address of a server."""
    log = folder / "server.log"
    with log.open("w") as errors:
        command = [*AUTOSCHED, "serve", "--port", "0", *flags]
        process = subprocess.Popen(
            command, cwd=folder, stderr=errors, env={**os.environ, **variables}
        )
    with process:
        while not (found := re.search(r"Listening on ([0-9.]+:[0-9]+)", log.read_text())):
            if process.poll() is not None:
                raise RuntimeError(log.read_text())
            time.sleep(0.1)
        try:
            yield found[1]
        finally:
            process.terminate()


def answer_ms(address: str, expression: str, step: str | None) -> float:
    """Times one request on a connection of its own, as NNFusion makes it."""
    headers = {"COMPUTE_V1": expression} | ({"STEP": step} if step else {})
    started = time.perf_counter()
    with closing(HTTPConnection(address)) as connection:
        connection.request("GET", "/", "-w", headers)
        response = connection.getresponse()
        text = response.read()
    if response.status != 200:
        raise RuntimeError(text.decode())
    return 1e3 * (time.perf_counter() - started)


def main() -> None:
    options = arguments(__doc__).parse_args()
    started = time.time()
    folder = fresh_folder(options.work / "antares-server")
    has_gpu = CUDA.detect(0) is not None
    variables = {} if has_gpu else {"PYTHONPATH": f"{ROOT / 'tests' / 'fake_gpu'}:{ROOT}"}
    queued = [
        convolution(Conv2d(1, 4 + n % 40, (4 + n // 40,) * 2, 16, (3, 3), padding=(1, 1, 1, 1)))
        for n in range(QUEUED)
    ]
    times: dict[str, list[float]] = {}
    with server(folder, variables) as address:
        times["submit"] = [answer_ms(address, text, _STEPS) for text in queued]
    # A new server has read none of the expressions, and tunes from its start.
    with server(folder, variables) as address:
        times["poll"] = []
        end = time.monotonic() + _POLLING_S
        while time.monotonic() < end:
            times["poll"] += (answer_ms(address, text, "0") for text in queued)
        heaviest = queued[-20:]
        times["fetch"] = [answer_ms(address, text, None) for text in heaviest]
    convs = (kernel.workload for kernel in read_kernel_list(RESNET50))
    resnet = [convolution(conv) for conv in convs if isinstance(conv, Conv2d)]
    with server(folder, {}, "--device", "v100", "--include-predicted") as address:
        times["predicted fetch"] = [answer_ms(address, text, None) for text in resnet]
    rows = {
        name: {"requests": len(samples)}
        | dict(
            zip(
                ("median", "p99", "most"),
                np.percentile(samples, (50, 99, 100)).tolist(),
                strict=True,
            )
        )
        for name, samples in times.items()
    }
    result = {"queued": QUEUED, "has_gpu": has_gpu, "ms": rows}
    publish(
        "antares-server", started, result, {f"{n} ms": row["median"] for n, row in rows.items()}
    )


if __name__ == "__main__":
    main()
