"""Why a run ended: on an exception, or for lack of memory, which may also be about to happen.

It is the only use that a diagnosis makes of system metrics. It stands apart from the checks, which are weighed against
each other as causes of how the training went.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.diagnose.finding import Finding
from metrana.model.arrays import Floats
from metrana.model.series import SystemMetric
from metrana.read.catalog import stored_series
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql import info
from metrana.read.sql import runs as run_sql
from metrana.store.public_tables import events, run_points, runs, series
from metrana.store.records.events import EXCEPTION, NAN_EXCEPTION, OUT_OF_MEMORY, RESUME

_DEAD = ("failed", "crashed")
# Percentages of the limit. Lower ones would catch more sudden peaks, and blame memory for more unrelated failures.
_FULL, _NEARLY_FULL = 95, 80
_LEAST_RISE = 5  # in percentage points. JAX and PyTorch hold most of a GPU from the start, which is no fault.
_RECENT_MILLIS = 75_000  # before the last sign of life. An older reading is of an earlier attempt.
_MOST_READINGS = 120  # an hour's; more would show a slower leak, and blur a recent one
_NAN_ADVICE = (
    "Look in the last update for a logarithm, a root or a division of zero. Log the losses and the gradient's norm at "
    "every update, to see which goes first."
)
_MEMORY_ADVICE = (
    "Look for something that grows with every step, such as a list of tensors or a buffer with no limit. Otherwise use "
    "fewer environments or a smaller batch, or ask for more memory."
)


class _Gauge(NamedTuple):
    """The latest readings of one series, the oldest first."""

    name: str
    is_gpu: bool
    minutes: Floats
    percent: Floats

    @property
    def _middle(self) -> int:
        """Every job grows as it starts, so a rise is counted from here."""
        return (len(self.percent) - 1) // 2

    @property
    def has_risen(self) -> bool:
        return bool(self.percent[-1] >= self.percent[self._middle] + _LEAST_RISE)

    @property
    def was_filling(self) -> bool:
        """Whether it was full, or would have been by the next reading."""
        last, rise = self.percent[-1], max(np.diff(self.percent[-2:]).sum(), 0)
        return bool(last >= _NEARLY_FULL and last + rise >= _FULL)

    def __str__(self) -> str:
        if not self.has_risen:
            return f"{self.name} was {self.percent[-1]:.0f}%"
        before, minutes = self.percent[self._middle], self.minutes[-1] - self.minutes[self._middle]
        return f"{self.name} rose from {before:.0f}% to {self.percent[-1]:.0f}% in {minutes:.3g} minutes"


def with_ending(scope: Scope, run: StoredRun, findings: list[Finding]) -> list[Finding]:
    """The findings, with those on how the run ended. Faults stay before notices."""
    status_now = run_sql.fields(scope.dialect)["sys/status"][1]
    ((status, heard_at),) = scope.rows(sa.select(status_now, runs.c.heartbeat_at).where(runs.c.id == run.id))
    if status == "finished":
        return findings
    since, step = heard_at - _RECENT_MILLIS, info.read(scope, run).latest_rl_step or 0
    kind, error = _last_error(scope, run, since) if status in _DEAD else ("", "")
    findings, steps = list(findings), (step, step)
    if verdict := _on_memory(scope, run, status, since, error if kind == OUT_OF_MEMORY else ""):
        is_fault, subject, evidence = verdict
        findings.insert(0, Finding(is_fault, steps, subject, evidence, _MEMORY_ADVICE, check="memory"))
    if kind == EXCEPTION:
        evidence = f"The run ended with {error!r}."
        findings.insert(0, Finding(False, steps, kind, evidence, "See the job's traceback.", check="exception"))
    elif kind == NAN_EXCEPTION and not any(one.is_fault and one.check == "non_finite" for one in findings):
        # After the other faults, which came before it and may have caused it.
        evidence = f"A NaN or an infinity ended the run, with {error!r}."
        findings.append(Finding(True, steps, kind, evidence, _NAN_ADVICE, check="non_finite"))
    return sorted(findings, key=lambda one: not one.is_fault)


def _last_error(scope: Scope, run: StoredRun, since: int) -> tuple[str, str]:
    """Its kind and its text, which are empty if the run's last job left none."""
    c, kinds = events.c, (OUT_OF_MEMORY, NAN_EXCEPTION, EXCEPTION, RESUME)
    noted = sa.select(c.kind, c.text).where(c.run_id == run.id, c.kind.in_(kinds), c.logged_at >= since * 1000)
    rows = scope.rows(noted.order_by(c.logged_at.desc()).limit(1))
    return (rows[0].kind, rows[0].text) if rows and rows[0].kind != RESUME else ("", "")


def _on_memory(scope: Scope, run: StoredRun, status: str, since: int, error: str) -> tuple[bool, str, str] | None:
    gauges = sorted(_gauges(scope, run, since), key=lambda one: (not one.has_risen, -one.percent[-1]))
    if error:
        rises = "".join(f" Before that, {one}." for one in gauges[:1] if one.has_risen)
        return True, OUT_OF_MEMORY, f"The run ran out of memory, and ended with {error!r}.{rises}"
    for gauge in gauges:
        if status == "running" and gauge.has_risen and gauge.percent[-1] >= _NEARLY_FULL:
            return False, gauge.name, f"Memory is filling up: {gauge}."
        # An allocation that fails on a GPU raises an error, and kills nothing.
        may_be_cause = status == "failed" and gauge.has_risen if gauge.is_gpu else status != "running"
        if may_be_cause and gauge.was_filling:
            if status in _DEAD and gauge.has_risen:
                return True, gauge.name, f"The run probably ran out of memory: just before it {status}, {gauge}."
            return False, gauge.name, f"Memory was nearly full when the run stopped: {gauge}."
    return None


def _gauges(scope: Scope, run: StoredRun, since: int) -> Iterator[_Gauge]:
    c, names = run_points.c, [SystemMetric.MEMORY_PERCENT.value, SystemMetric.GPU_MEMORY_PERCENT.value]
    for one in stored_series(scope, series.c.run_id == run.id, series.c.metric.in_(names)):
        latest = sa.select(c.timestamp, c.value).where(c.series_id == one.id, c.value.between(0, 200))
        rows = scope.rows(latest.order_by(c.step.desc()).limit(_MOST_READINGS))[::-1]
        if rows and rows[-1].timestamp >= since:
            times, percent = np.array(rows, dtype=float).T
            start = np.flatnonzero(np.diff(times, prepend=-np.inf) > 4 * _RECENT_MILLIS)[-1]  # of this attempt
            yield _Gauge(one.identity.key, one.identity.metric == names[1], times[start:] / 60_000, percent[start:])
