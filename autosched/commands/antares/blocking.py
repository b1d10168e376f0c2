"""Stands in for the program `antares`, which NNFusion runs for each kernel when it has no server.

It passes the request on to the server that started NNFusion, and waits for the answer.
"""

import os
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from autosched.errors import AutoschedError
from autosched.formats.exports.antares_reply import BACKEND, COMPLETED, ERROR
from autosched.system.output import write_whole

_POLL_S = 0.25


@contextmanager
def antares_on_path(address: str) -> Iterator[str]:
    """Yields a PATH that starts with a temporary folder, in which `antares` is this module."""
    search_path = shlex.quote(os.pathsep.join(filter(None, sys.path)))
    command = shlex.join(
        [sys.executable, "-P", "-m", "autosched.commands.antares.blocking", address]
    )
    with tempfile.TemporaryDirectory(prefix="autosched-") as folder:
        program = Path(folder, "antares")
        program.write_text(f'#!/bin/sh\nPYTHONPATH={search_path} exec {command} "$@"\n')
        program.chmod(0o700)
        yield os.pathsep.join([folder, *os.get_exec_path()])


def _ask(address: str, step: str | None) -> str:
    headers = {"COMPUTE_V1": os.fsencode(" ".join(os.environ.get("COMPUTE_V1", "").splitlines()))}
    if step:
        headers["STEP"] = os.fsencode(step)
    with closing(HTTPConnection(address)) as connection:
        connection.request("GET", "/", headers=headers)
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != HTTPStatus.OK:
        raise AutoschedError(text.removeprefix(ERROR).strip())
    return text


def _kernel(address: str) -> str:
    if (backend := os.environ.get("BACKEND", BACKEND)) != BACKEND:
        raise AutoschedError(f"only BACKEND={BACKEND} is served, and not {backend}")
    if (steps := os.environ.get("STEP", "0")) != "0":
        _ask(address, steps)
        while COMPLETED not in _ask(address, "0"):
            time.sleep(_POLL_S)
    return _ask(address, None)


def main() -> None:
    match sys.argv[1:]:
        case [address, "save", file]:
            pass
        case _:
            sys.exit("error: this stand-in for Antares takes only `antares save FILE`")
    try:
        write_whole(Path(file), _kernel(address))
    except (AutoschedError, OSError, HTTPException) as error:
        # NNFusion would otherwise take the untuned kernel that an earlier call left there.
        Path(file).unlink(missing_ok=True)
        sys.exit(f"autosched has no kernel for this operator: {error}")


if __name__ == "__main__":
    main()
