"""Answers NNFusion's polls, submits and fetches."""

import asyncio
import logging
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, TypeVar

from autosched.commands.antares.setup import Setup
from autosched.commands.antares.standing import Standing, refused, standing_of
from autosched.commands.antares.tuner import Tuner
from autosched.commands.antares.writer import Writer
from autosched.db import requests, runs
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.errors import AutoschedError, BuildError, InputError
from autosched.formats.exports.antares_reply import progress_lines
from autosched.report.text import counted
from autosched.search.settings import MOST_TRIALS
from autosched.workloads.antares.syntax import MalformedError
from autosched.workloads.antares.translation import Translation, translate
from autosched.workloads.fields import quote

_LIST_QUEUE = "@"
_KEPT_EXPRESSIONS = 4096
_PATIENCE_S = 0.02

_log = logging.getLogger(__name__)

_Result = TypeVar("_Result")


class DeclinedError(AutoschedError):
    """NNFusion is to use its own kernel."""


class Service:
    """Uses the DB on one thread and writes kernels on another, so that no fetch delays a poll."""

    def __init__(self, setup: Setup, say: Callable[[str], None]) -> None:
        self._setup = setup
        self._say = say
        self._translate = lru_cache(_KEPT_EXPRESSIONS)(translate)
        self._warn_once = lru_cache(_KEPT_EXPRESSIONS)(_log.warning)
        self._db_thread = ThreadPoolExecutor(1)
        self._writer_thread = ThreadPoolExecutor(1)
        self._tuner: Tuner | None = None
        self._known: dict[str, Standing] = {}  # By workload line.
        self._db_thread.submit(self._open).result()
        self._writer = self._writer_thread.submit(Writer, setup).result()

    def _open(self) -> None:
        setup = self._setup
        connection = Connection(setup.db, create=True)
        self._store = Store(connection).allowed_on(setup.machine)
        if setup.tune:
            self._run = runs.begin_run(connection, {"serves": str(setup.machine)})
            requests.resume(connection, self._run, setup.machine)
            if queue := requests.waiting(connection, setup.machine):
                self._say(f"Resuming {counted(len(queue), 'request')} from {setup.db}")
            self._known |= {queued.line: Standing(planned_steps=queued.steps) for queued in queue}
            self._tuner = Tuner(setup, self._run, self._say)

    def close(self, *, at_once: bool) -> None:
        if self._tuner:
            self._tuner.end(at_once=at_once)
            self._db_thread.submit(runs.end_run, self._store.connection, self._run)
        self._db_thread.submit(self._store.connection.close)
        self._db_thread.shutdown()
        self._writer_thread.shutdown(wait=False, cancel_futures=True)
        self._writer.close()

    async def answer(self, expression: str | None, step: str | None) -> str:
        """Returns the reply to a request's headers `COMPUTE_V1` and `STEP`."""
        if step == _LIST_QUEUE:
            queue = await self._in_db(requests.waiting, self._store.connection, self._setup.machine)
            return "".join(f"Steps: {each.steps}; Exprs: {each.expression}\n" for each in queue)
        if not expression:
            raise MalformedError("the request needs an Antares expression in the header COMPUTE_V1")
        if step is not None and not (
            re.fullmatch("[0-9]{1,10}", step) and int(step) <= MOST_TRIALS
        ):
            raise MalformedError(f"STEP must be from 0 to {MOST_TRIALS:,}, not {quote(step)}")
        is_poll = step is not None and not int(step)
        try:
            translation = self._translate(expression)
        except MalformedError:
            raise
        except InputError as error:
            declined = self._declined(expression, str(error))
            if not is_poll:
                raise declined from None
            # NNFusion would take an error for work that is still to be done, and never go on.
            return _trailer(refused(str(error)))
        if step is None:
            return await self._fetch(translation, expression)
        if is_poll:
            return await self._poll(translation, expression)
        return await self._in_db(self._submit, translation, expression, int(step))

    def _in_db(self, function: Callable[..., _Result], *arguments: Any) -> asyncio.Future[_Result]:
        return asyncio.wrap_future(self._db_thread.submit(function, *arguments))

    async def _poll(self, translation: Translation, expression: str) -> str:
        """Gives the last known answer while another process keeps the DB locked."""
        reading = self._in_db(self._standing, translation)
        await asyncio.wait([reading], timeout=_PATIENCE_S)
        if not reading.done() and (known := self._known.get(translation.workload.line)):
            reading.cancel()
            return _trailer(known)
        standing = await reading
        if standing.refusal and standing.is_done:
            self._declined(expression, standing.refusal)
        return _trailer(standing)

    def _standing(self, translation: Translation) -> Standing:
        with self._store.connection.transaction("DEFERRED"):
            standing = standing_of(translation, self._store, self._setup)
        if standing.planned_steps:
            self._known[translation.workload.line] = standing
        return standing

    def _submit(self, translation: Translation, expression: str, steps: int) -> str:
        workload = translation.workload
        standing = self._standing(translation)
        if standing.planned_steps < steps:
            assert self._tuner
            requests.submit(
                self._store, self._run, self._setup.machine, workload, expression, steps
            )
            self._known[workload.line] = Standing(planned_steps=steps)
            self._tuner.wake()
        elif standing.refusal:
            raise self._declined(expression, standing.refusal)
        return "[Async Task Has Been Put in Background ..]\n"

    async def _fetch(self, translation: Translation, expression: str) -> str:
        standing = await self._in_db(self._standing, translation)
        if standing.refusal:
            raise self._declined(expression, standing.refusal)
        writing = self._writer_thread.submit(self._writer.source, expression, standing.schedule)
        try:
            source = await asyncio.wrap_future(writing)
        except BuildError as error:
            raise self._declined(expression, f"it cannot be built: {error}") from None
        if standing.doubt:
            self._warn_once("sent %s, though %s", translation.workload.name, standing.doubt)
        return f"{source}\n{_trailer(standing)}"

    def _declined(self, expression: str, cause: str) -> DeclinedError:
        """Logs why, and returns the error that says so."""
        self._warn_once("declined a kernel: %s\n  %.2000r", cause, expression)
        return DeclinedError(cause)


def _trailer(standing: Standing) -> str:
    """Returns the comments that end a reply, which are all that NNFusion reads of a poll's."""
    remark = f"declined: {standing.refusal}" if standing.refusal else standing.doubt
    progress = progress_lines(
        standing.planned_steps, standing.best_step, standing.time_ms, done=standing.is_done
    )
    return (f"// autosched: {' '.join(remark.split())}\n" if remark else "") + progress
