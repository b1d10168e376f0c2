"""Listens for NNFusion's requests, until it is ended or the command that it runs has."""

import asyncio
import gc
import logging
import os
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from aiohttp import web

from autosched.commands.antares.blocking import antares_on_path
from autosched.commands.antares.service import DeclinedError, Service
from autosched.commands.antares.setup import Setup
from autosched.errors import AutoschedError, InputError
from autosched.formats.exports.antares_reply import ERROR
from autosched.measure.measurer import describe
from autosched.system.output import printable
from autosched.workloads.antares.call import MOST_CHARACTERS

USUAL_PORT = 8880

# The reader refuses less than this, so that most oversized requests get an error in our words.
_MOST_HEADER_BYTES = 16 * MOST_CHARACTERS
_MOST_HEADERS = 32
_SHUTDOWN_S = 1

_log = logging.getLogger(__name__)


def serve(
    setup: Setup, host: str, port: int | None, command: Sequence[str], say: Callable[[str], None]
) -> int:
    """Returns the command's exit status. With no command, it serves until it is interrupted."""
    if port is None:
        port = 0 if command else USUAL_PORT
    with _listening(host, port) as listener:
        say(setup.description)
        service = Service(setup, say)
        gc.freeze()  # A full collection of all that was imported would hold up a poll.
        status = None
        try:
            status = asyncio.run(_serve(service, listener, command, say))
        finally:
            service.close(at_once=status is None)
    if status is None:
        raise KeyboardInterrupt
    return status


def _listening(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port))
    except (OSError, TypeError) as error:
        raise InputError(
            f"cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}; "
            "choose another --port, or an IPv4 --host of this machine"
        ) from None


async def _serve(
    service: Service, listener: socket.socket, command: Sequence[str], say: Callable[[str], None]
) -> int | None:
    """Returns the command's exit status, or None after an interrupt."""
    application = web.Application()
    application.router.add_get("/", partial(_handle, service))
    # The client is told what is wrong with its HTTP, and the log needs no traceback of it.
    logging.getLogger("aiohttp.server").disabled = True
    runner = web.AppRunner(
        application,
        access_log=None,
        shutdown_timeout=_SHUTDOWN_S,
        max_field_size=_MOST_HEADER_BYTES,
        max_headers=_MOST_HEADERS,
    )
    await runner.setup()
    await web.SockSite(runner, listener).start()
    address = "{}:{}".format(*listener.getsockname())
    work = asyncio.create_task(_run(command, address) if command else _wait(address, say))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, work.cancel)
    try:
        with suppress(asyncio.CancelledError):
            return await work
        return None
    finally:
        await runner.cleanup()


async def _handle(service: Service, request: web.Request) -> web.Response:
    expression, step = (request.headers.get(name) for name in ("COMPUTE_V1", "STEP"))
    try:
        reply = await service.answer(expression and expression.strip(), step and step.strip())
    except Exception as error:
        cause = str(error) if isinstance(error, AutoschedError) else describe(error)
        if not isinstance(error, DeclinedError):
            _log.warning("a request failed: %s", cause)
        # Older versions of NNFusion look at the first word, and newer ones at the status.
        return web.Response(status=500, text=printable(f"{ERROR} {cause}\n"))
    return web.Response(text=reply)


async def _wait(address: str, say: Callable[[str], None]) -> int:
    say(
        f"Listening on {address}. Run this until it has no more kernels to wait for:\n"
        f"  nnfusion MODEL.onnx -f onnx -fantares_mode=true -fantares_codegen_server={address} "
        "-fkernel_tuning_steps=100 -fblockfusion_level=0"
    )
    return await asyncio.Future[int]()


async def _run(command: Sequence[str], address: str) -> int:
    with antares_on_path(address) as path:
        try:
            child = await asyncio.create_subprocess_exec(*command, env=os.environ | {"PATH": path})
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
        try:
            status = await child.wait()
        finally:
            with suppress(ProcessLookupError):
                child.terminate()
    return status if status >= 0 else 128 - status
