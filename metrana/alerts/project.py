"""Which of a project's runs need somebody's attention."""

import re
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from metrana.alerts.destinations import Alert
from metrana.alerts.faults import RunWatcher, Suspicion
from metrana.alerts.ledger import Ledger
from metrana.model.errors import MetranaStoreError, MetranaWarning
from metrana.model.text import made_storable
from metrana.query import QueryClient
from metrana.query.run_calls import signs_of_life

# At the very first look, runs that ended longer ago are history. Longer would flood a channel with old news.
_HISTORY_SECS = 24 * 3600
_LONGEST_TEXT = 3000  # what Slack shows of a message without folding it
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f]")

_Run = dict[str, Any]  # as `signs_of_life` gives it


class ProjectWatcher:
    """Notes in the ledger go by a run's uid, so a rename repeats nothing, and a new run of an old name is new."""

    def __init__(
        self,
        client: QueryClient,
        ledger: Ledger,
        watch_run: Callable[[str], RunWatcher],
        silence_secs: float,
        only: str | None = None,
    ) -> None:
        self._client, self._ledger, self._watch_run = client, ledger, watch_run
        self._silence_secs, self._only = silence_secs, only
        self._watchers: dict[tuple[str, str, int], RunWatcher] = {}
        self.is_over = False  # the one run that it follows has ended

    def look(self) -> Iterator[Alert]:
        """The new alerts, each of which is in the ledger by then. Crashes come first, since they are quick to find."""
        runs = [run for run in signs_of_life(self._client._reader) if self._only in (None, run["name"])]
        self.is_over = self._only is not None and not any(run["status"] == "running" for run in runs)
        if self._ledger.note("begun") is None:
            old = (run for run in runs if run["silent_secs"] > _HISTORY_SECS and self._only is None)
            notes = {f"{run['uid']} {what}": _ending(run) for run in old for what in ("ended", "examined")}
            self._ledger.record({"begun": True, **notes})
        for run in runs:
            yield from self._silence(run) if run["status"] == "running" else self._crash(run)
        live = {_attempt(run) for run in runs if run["status"] == "running"}
        self._watchers = {attempt: watcher for attempt, watcher in self._watchers.items() if attempt in live}
        for run in runs:
            if self._ledger.note(f"{run['uid']} examined") != _ending(run):
                yield from self._faults(run)

    def _crash(self, run: _Run) -> Iterator[Alert]:
        key, place = f"{run['uid']} ended", "" if run["rl_step"] is None else f" at RL step {run['rl_step']:,}"
        if run["status"] in ("failed", "crashed") and self._ledger.note(key) != _ending(run):
            gone = f"has not been heard from for {_minutes(run['silent_secs'])}. It was killed or cut off{place}."
            text = f"failed{place}." if run["status"] == "failed" else gone
            yield self._tell(run, "crash", text, {key: _ending(run)})

    def _silence(self, run: _Run) -> Iterator[Alert]:
        """A job that hangs still sends heartbeats, but no batches."""
        key, now = f"{run['uid']} batches", time.time()
        batches, since, is_told = self._ledger.note(key) or (None, now, False)
        if batches != run["batches"]:
            self._ledger.record({key: (run["batches"], now, False)})
        elif not is_told and 0 < self._silence_secs <= now - since:
            text = f"is running, but has logged nothing for {_minutes(now - since)}."
            yield self._tell(run, "silence", text, {key: (batches, since, True)})

    def _faults(self, run: _Run) -> Iterator[Alert]:
        is_live = run["status"] == "running"
        doubts = f"{run['uid']} suspected {len(run['rewinds'])}"
        if (watcher := self._watchers.get(_attempt(run))) is None:
            watcher = self._watch_run(run["name"])
            watcher.suspicion = Suspicion(*self._ledger.note(doubts) or ())  # so that `--once` can confirm a fault
        before = watcher.suspicion
        if is_live:
            self._watchers[_attempt(run)] = watcher
        try:
            findings = watcher.look(is_live=is_live)
        except MetranaStoreError:
            raise
        except Exception as error:  # one odd run must not end the watch over all the others
            warnings.warn(f"cannot examine the run {run['name']!r}: {error}", MetranaWarning, stacklevel=1)
            self._watchers.pop(_attempt(run), None)
            return
        for finding in (one for one in findings if one.check is not None):
            key = f"{run['uid']} {finding.check}"
            note = len(run["rewinds"]), finding.rl_step
            if finding.is_fall:  # a later watcher finds the fall again, and perhaps not its cause
                self._ledger.record({f"{run['uid']} change": note})
            if (told := self._ledger.note(key)) is None or _was_rewound_past(run, *told):
                yield self._tell(run, "fault", f"has a fault.\n{finding.text}", {key: note})
        if watcher.suspicion != before:
            self._ledger.record({doubts: watcher.suspicion})
        if not is_live:
            self._ledger.record({f"{run['uid']} examined": _ending(run)})

    def _tell(self, run: _Run, kind: str, text: str, notes: dict[str, Any]) -> Alert:
        whole = f"The run {run['name']!r} of project {self._client._reader.project!r} {text}"
        alert = Alert(run["name"], kind, _CONTROL.sub(" ", made_storable(whole))[:_LONGEST_TEXT])
        self._ledger.record(notes, [alert])
        return alert


def _attempt(run: _Run) -> tuple[str, str, int]:
    return run["uid"], run["name"], len(run["rewinds"])


def _ending(run: _Run) -> list[object]:
    """What tells one end of a run from the next, after a resume."""
    return [run["status"], run["status_at"]]


def _was_rewound_past(run: _Run, rewinds: int, rl_step: int) -> bool:
    """Whether a rewind has taken back a fault that was told, so that the same one again is news."""
    return any(step < rl_step for step in run["rewinds"][rewinds:])


def _minutes(secs: float) -> str:
    return f"{secs / 60:,.0f} minutes" if secs >= 90 else f"{secs:.0f} seconds"
