"""Shows progress on standard error: bars in a terminal, and plain lines in a log."""

import math
import time
from datetime import timedelta
from typing import Self

from rich import progress as bars

from autosched.measure.records import StopReason
from autosched.report.tables import plain_console
from autosched.search.progress import Progress

_BAR_INTERVAL_S = 0.25
_LINE_INTERVAL_S = 15
_ENDINGS: dict[str, str] = {
    StopReason.TRIALS: "reached --trials",
    StopReason.TIME: "reached --time-budget",
    StopReason.EXHAUSTED: "no schedule left",
    StopReason.NEGLIGIBLE: "too small to matter",
}


class ProgressDisplay:
    def __init__(self, enabled: bool) -> None:
        self._console = plain_console(stderr=True)
        self._console.quiet = not enabled
        self.deadline = math.inf  # On the monotonic clock.
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}"),
            bars.BarColumn(bar_width=24),
            bars.MofNCompleteColumn(),
            bars.TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            # Drawn between trials only: a refresh thread would disturb the timing.
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not (enabled and self._console.is_terminal),
        )
        self._trials = self._bars.add_task("trials", total=None, note="starting")
        self._kernels = self._bars.add_task("kernels", total=None, note="")
        self._shown = time.monotonic()
        self._first_trial: float | None = None

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def say(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def update(self, progress: Progress) -> None:
        now = time.monotonic()
        if progress.trials_done and self._first_trial is None:
            self._first_trial = now
        if progress.finished:
            self.say(
                f"[{progress.kernels_done}/{progress.kernels}] {progress.kernel}: "
                f"{_ENDINGS.get(progress.finished, progress.finished)} after "
                f"{progress.kernel_trials} trials"
            )
        if now - self._shown < (_LINE_INTERVAL_S if self._bars.disable else _BAR_INTERVAL_S):
            return
        self._shown = now
        eta = f"ETA {self._eta(progress, now)}"
        total = progress.trials_done + progress.trials_left
        if self._bars.disable:
            self.say(f"{progress.trials_done} of about {total} trials, {eta}")
            return
        self._bars.update(self._trials, completed=progress.trials_done, total=total, note=eta)
        self._bars.update(
            self._kernels,
            completed=progress.kernels_done,
            total=progress.kernels,
            note=progress.kernel,
            refresh=True,
        )

    def _eta(self, progress: Progress, now: float) -> str:
        if self._first_trial is None or progress.trials_done < 2:
            return "unknown"
        left = progress.trials_left * (now - self._first_trial) / (progress.trials_done - 1)
        return str(timedelta(seconds=round(max(0, min(left, self.deadline - now)))))
