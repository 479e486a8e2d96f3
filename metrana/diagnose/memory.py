"""Whether a run ended for lack of memory, or is about to.

It is the only use that a diagnosis makes of system metrics. It stands apart from the checks, which are weighed against
each other as causes of how the training went: memory neither explains any of those nor follows from them.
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
from metrana.store.records.events import OUT_OF_MEMORY

_CHECK = "memory"
# Percentages of the limit. Lower ones would catch more sudden peaks, and blame memory for more unrelated failures.
_FULL, _NEARLY_FULL = 95, 80
_LEAST_RISE = 5  # in percentage points. JAX and PyTorch hold most of a GPU from the start, which is no fault.
_RECENT_MILLIS = 75_000  # before the last sign of life. An older reading is of an earlier attempt.
_MOST_READINGS = 120  # an hour's; more would show a slower leak, and blur a recent one
_ADVICE = (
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


def with_memory(scope: Scope, run: StoredRun, findings: list[Finding]) -> list[Finding]:
    """The findings, with one on memory if there is one. Faults stay before notices."""
    if (verdict := _verdict(scope, run)) is None:
        return findings
    is_fault, subject, evidence = verdict
    step = info.read(scope, run).latest_rl_step or 0
    finding = Finding(is_fault, (step, step), subject, evidence, _ADVICE, check=_CHECK)
    return sorted([finding, *findings], key=lambda one: not one.is_fault)


def _verdict(scope: Scope, run: StoredRun) -> tuple[bool, str, str] | None:
    status_now = run_sql.fields(scope.dialect)["sys/status"][1]
    ((status, heard_at),) = scope.rows(sa.select(status_now, runs.c.heartbeat_at).where(runs.c.id == run.id))
    if status == "finished":
        return None
    since, has_died = heard_at - _RECENT_MILLIS, status in ("failed", "crashed")
    gauges = sorted(_gauges(scope, run, since), key=lambda one: (not one.has_risen, -one.percent[-1]))
    noted = events.c.run_id == run.id, events.c.kind == OUT_OF_MEMORY, events.c.logged_at >= since * 1000
    if has_died and (errors := scope.values(sa.select(events.c.text).where(*noted).order_by(events.c.logged_at))):
        rises = "".join(f" Before that, {one}." for one in gauges[:1] if one.has_risen)
        return True, OUT_OF_MEMORY, f"The run ran out of memory, and ended with {errors[-1]!r}.{rises}"
    for gauge in gauges:
        if status == "running" and gauge.has_risen and gauge.percent[-1] >= _NEARLY_FULL:
            return False, gauge.name, f"Memory is filling up: {gauge}."
        # An allocation that fails on a GPU raises an error, and kills nothing.
        may_be_cause = status == "failed" and gauge.has_risen if gauge.is_gpu else status != "running"
        if may_be_cause and gauge.was_filling:
            if has_died and gauge.has_risen:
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
