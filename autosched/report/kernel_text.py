"""Writes what `show` and `forget` print."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence

from autosched.db.forget import Records
from autosched.db.history import Record, TrialRecord, VerdictRecord
from autosched.db.store import IMPORTED, MEASURED, PREDICTED
from autosched.db.summary import KernelResult
from autosched.measure.records import BUSY, COLD, WARM, Outcome
from autosched.report.caveats import caveat_sentences, caveats
from autosched.report.kernel_details import STALE, KernelDetails, Listing, StageSource
from autosched.report.text import counted, date, escaped, milliseconds, table

_ORIGINS = {
    MEASURED: "measured",
    IMPORTED: "imported from another tuner's log",
    PREDICTED: "predicted, and never timed",
    STALE: "stale: its template has changed, so it has no code until it is tuned again",
}
_TIMED = Outcome.OK, Outcome.CUT
_SEARCH_COLUMNS = (
    "started",
    "origin",
    "sampler",
    ">trials",
    ">best ms",
    ">speedup",
    "cache",
    "built by",
    "notes",
)
_FINALS_COLUMNS = (
    "timed",
    ">trials",
    "winner",
    ">tuned ms",
    ">default ms",
    ">library ms",
    "cache",
    "built by",
    "notes",
)


def details_text(details: KernelDetails) -> str:
    parts = [
        f"{details.name} on {escaped(details.machine)}\n{details.workload}",
        _result_text(details.result) if details.result else "",
        _schedule_text(details),
        _uses_text(details.inputs),
        _searches_text(details.trials),
        _finals_text(details.verdicts),
        *map(_stage_text, details.code),
    ]
    return "\n\n".join(filter(None, parts))


def _result_text(result: KernelResult) -> str:
    lines = [f"Status: {result.status}, with {counted(result.trials, 'trial')}"]
    if result.best_ms:
        caches = f", with {result.cache_mode} caches" if result.cache_mode in (WARM, COLD) else ""
        when = f"{result.origin} on {date(result.timed)}{caches}"
        lines.append(f"Time: {milliseconds(result.best_ms)} ms, {when}")
    if result.default_ms:
        lines.append(f"The default schedule: {milliseconds(result.default_ms)} ms")
    if result.library_ms:
        lines.append(f"{result.library}: {milliseconds(result.library_ms)} ms")
    if notes := caveats(result):
        lines.append(f"Notes: {', '.join(notes)}")
    lines += caveat_sentences([result])
    return "\n".join(map(escaped, lines))


def _schedule_text(details: KernelDetails) -> str:
    schedule = details.schedule
    if not schedule:
        return "Schedule: none has been timed successfully."
    origin = _ORIGINS[details.origin or MEASURED]
    knobs = " ".join(f"{knob}={value}" for knob, value in schedule["knobs"].items())
    heading = f"Schedule: {schedule['template']}, version {schedule['version']} ({origin})"
    return f"{escaped(heading)}\n  {escaped(knobs)}"


def _uses_text(uses: Sequence[Listing]) -> str:
    if not uses:
        return "Inputs: the DB remembers none that lists it."
    lines = ["Inputs:"]
    for use in uses:
        served = ", for these ONNX nodes:" if use.nodes else ""
        lines.append(f"  {use.input}  {use.name} lists it {counted(use.count, 'time')}{served}")
        lines += [f"       {node}" for node in use.nodes]
    return "\n".join(map(escaped, lines))


def _searches_text(trials: Sequence[TrialRecord]) -> str:
    searches = defaultdict(list)
    for trial in trials:
        searches[trial.run, _origin(trial), trial.cache_mode, trial.tvm_version].append(trial)
    rows = [_search_row(search) for search in searches.values()]
    return f"History of searches:\n{table(_SEARCH_COLUMNS, rows)}" if rows else ""


def _search_row(trials: Sequence[TrialRecord]) -> list[str]:
    first = trials[0]
    timed = [trial for trial in trials if trial.ratio and trial.outcome == Outcome.OK]
    best = min(timed, key=lambda trial: (trial.detail == BUSY, trial.ratio), default=None)
    # Only a trial that was timed here has the default schedule as its anchor.
    ratio = best.ratio if best and best.origin == MEASURED else None
    notes = Counter(trial.outcome for trial in trials if trial.outcome not in _TIMED)
    notes.update(BUSY for trial in trials if trial.detail == BUSY)
    return [
        date(first.created),
        _origin(first),
        first.sampler or "-",
        str(len(trials)),
        milliseconds(best.time_ms if best else None),
        f"{1 / ratio:.2f}x" if ratio else "-",
        first.cache_mode if timed else "-",
        first.tvm_version or "-",
        ", ".join(f"{count} {note}" for note, count in notes.items()),
    ]


def _origin(record: Record) -> str:
    return f"{record.origin} ({STALE})" if record.stale else record.origin


def _finals_text(verdicts: Sequence[VerdictRecord]) -> str:
    rows = [
        [
            date(verdict.created),
            str(verdict.trials),
            verdict.schedule["template"],
            *map(milliseconds, (verdict.tuned_ms, verdict.default_ms, verdict.library_ms)),
            verdict.cache_mode or "-",
            verdict.tvm_version or "-",
            _verdict_notes(verdict),
        ]
        for verdict in verdicts
    ]
    return f"History of finals:\n{table(_FINALS_COLUMNS, rows)}" if rows else ""


def _verdict_notes(verdict: VerdictRecord) -> str:
    notes = {
        verdict.origin: verdict.origin != MEASURED,
        STALE: verdict.stale,
        "busy machine": verdict.busy,
    }
    return ", ".join(note for note, holds in notes.items() if holds)


def _stage_text(stage: StageSource) -> str:
    heading = (
        f"Code of the stage {stage.stage}, in {stage.language}. "
        f"It reads {', '.join(stage.reads)} and writes {', '.join(stage.writes)}."
    )
    if stage.grid:
        heading += f" Its grid is {stage.grid}, and its block {stage.block}."
    return f"{heading}\n{stage.source.rstrip()}"


def records_text(records: Sequence[Records]) -> str:
    lines = [
        f"  {counted(held.trials, 'trial')} and {counted(held.verdicts, 'verdict')} "
        f"of {held.name} on {held.machine}"
        for held in records
    ]
    return "\n".join(map(escaped, lines))


def variants_warning(records: Sequence[Records]) -> str | None:
    variants = dict.fromkeys(line for held in records for line in held.tuned_variants)
    if not variants:
        return None
    return (
        "the same product is also tuned with another epilogue or layout. Compile takes that "
        "schedule, and so still calls it tuned. To remove those too, give `autosched forget` "
        f"their lines: {shlex.join(variants)}"
    )
