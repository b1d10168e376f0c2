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
from autosched.workloads.antares.translation import translate
from autosched.workloads.fields import quote

_LIST_QUEUE = "@"
_KEPT_EXPRESSIONS = 4096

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
        self._db_thread.submit(self._open).result()
        self._writer = self._writer_thread.submit(Writer, setup).result()

    def _open(self) -> None:
        setup = self._setup
        connection = Connection(setup.db, create=True)
        self._store = Store(connection).allowed_on(setup.machine)
        if setup.tune:
            self._run = runs.begin_run(connection, {"serves": str(setup.machine)})
            if resumed := requests.resume(connection, self._run, setup.machine):
                self._say(f"Resuming {counted(resumed, 'request')} from {setup.db}")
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
            return await self._in_db(self._queue)
        if not expression:
            raise MalformedError("the request needs an Antares expression in the header COMPUTE_V1")
        if step is None:
            return await self._fetch(expression)
        if not re.fullmatch("[0-9]{1,10}", step) or int(step) > MOST_TRIALS:
            raise MalformedError(f"STEP must be from 0 to {MOST_TRIALS:,}, not {quote(step)}")
        if int(step):
            return await self._in_db(self._submit, expression, int(step))
        standing = await self._in_db(self._standing, expression)
        return _comment(standing) + _progress(standing)

    async def _in_db(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        return await asyncio.wrap_future(self._db_thread.submit(function, *arguments))

    def _queue(self) -> str:
        queue = requests.waiting(self._store.connection, self._setup.machine)
        return "".join(f"Steps: {queued.steps}; Exprs: {queued.expression}\n" for queued in queue)

    def _standing(self, expression: str) -> Standing:
        try:
            translation = self._translate(expression)
        except MalformedError:
            raise
        except InputError as error:
            standing = refused(str(error))
        else:
            with self._store.connection.transaction("DEFERRED"):
                standing = standing_of(translation, self._store, self._setup)
        if standing.refusal and standing.is_done:
            self._warn_once("declined %s: %s", self._name(expression), standing.refusal)
        return standing

    def _submit(self, expression: str, steps: int) -> str:
        standing = self._standing(expression)
        if standing.planned_steps < steps:
            assert self._tuner
            workload, machine = self._translate(expression).workload, self._setup.machine
            requests.submit(self._store, self._run, machine, workload, expression, steps)
            self._tuner.wake()
        elif standing.refusal:
            raise DeclinedError(standing.refusal)
        return "[Async Task Has Been Put in Background ..]\n"

    async def _fetch(self, expression: str) -> str:
        standing = await self._in_db(self._standing, expression)
        name = await self._in_db(self._name, expression)
        refusal = standing.refusal
        if not refusal:
            writing = self._writer_thread.submit(self._writer.source, expression, standing.schedule)
            try:
                source = await asyncio.wrap_future(writing)
            except BuildError as error:
                refusal = f"it cannot be built: {error}"
        if refusal:
            self._warn_once("declined %s: %s", name, refusal)
            raise DeclinedError(refusal)
        if standing.doubt:
            self._warn_once("sent %s, though %s", name, standing.doubt)
        return f"{source}\n{_comment(standing)}{_progress(standing)}"

    def _name(self, expression: str) -> str:
        try:
            return self._translate(expression).workload.name
        except InputError:
            return quote(expression)


def _comment(standing: Standing) -> str:
    remark = f"declined: {standing.refusal}" if standing.refusal else standing.doubt
    return f"// autosched: {' '.join(remark.split()) or 'it is tuned'}\n"


def _progress(standing: Standing) -> str:
    return progress_lines(
        standing.planned_steps, standing.best_step, standing.time_ms, done=standing.is_done
    )
