"""Reading where a run stands, for a writer that is not its first."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from metrana.model.errors import MetranaStoreError
from metrana.model.series import TOTAL_ENV_STEPS, SeriesIdentity
from metrana.store.names import identity_from_json, identity_to_json
from metrana.write.sending.flusher import Flusher
from metrana.write.sending.link import Link
from metrana.write.sending.outbox import Outbox, warn

OUTAGE_PATIENCE_SECS = 30.0  # how long into an outage a call waits: a server's restart is ridden out, but no more
_MOST_ASKED_ABOUT = 200_000  # environments; more would notice other writers in a larger vector, for more memory
_RETRY_SECS = 0.25

Positions = dict[str, Sequence[int]]  # by environment: the episode, env step and RL step of a series' last point


class PendingRewind(NamedTuple):
    """A rewind that was left undone, because a live writer had made the same one and was taken for another rank.

    That writer has points after the RL step in these environments and run-level series. If this writer begins with
    one of them, the other is an earlier attempt at the same work, and the rewind is needed after all.
    """

    environments: frozenset[str]
    run_series: frozenset[str]  # their digests
    settle: Callable[[bool], None]  # to be called once, with whether the rewind is needed


@dataclass
class _StoredSeries:
    """An RL series as the store had it when this writer first asked."""

    episodic: bool | None
    positions: Positions  # each is removed once it has been handed over
    contested: set[str]  # the environments in which another live writer has logged it
    has_rivals: bool  # whether any other writer had yet to close
    version: int  # by which the store tells whether the positions may have changed since


class Resumption:
    """Asks the store, on the flusher's thread, and only if somebody else can have written to the run."""

    def __init__(self, run: str, writer: str, link: Link, outbox: Outbox, flusher: Flusher) -> None:
        self.shared = False  # the run has, or has had, another writer
        self.handed_out = False  # it may have one: this writer's run was pickled, or its process forked
        # By digest, the run's series when this writer began, with each run-level one's last point. None if unknown.
        self.series_at_start: dict[str, list[Any] | None] | None = {}
        self.pending_rewind: PendingRewind | None = None
        self.cut_off_episodes: Sequence[dict[str, list[int]]] = ()
        self._run = run
        self._writer = writer
        self._link = link
        self._outbox = outbox
        self._flusher = flusher
        self._series: dict[SeriesIdentity, _StoredSeries] = {}
        self._environments: dict[str, list[int]] | None = None
        self._asked_about: set[str] = set()
        self._warned = False
        self._read_ahead: dict[str, str] = {}  # the answers of `read_for_outage`, as JSON, which takes less memory

    def read_ahead(self) -> None:
        """Learn where a resumed run stands while the store answers, so that no logging call waits out an outage."""
        answers = self._ask("read_for_outage", needed=False) or {}
        self._read_ahead = {key: json.dumps(answer) for key, answer in answers.items()}

    def streams(self, identity: SeriesIdentity, names: list[str], numbering: bool) -> tuple[bool | None, Positions]:
        """Whether the stored series has episodes, and where it stands in those of these environments that have it.

        Ask once, before the writer's first point in them. `numbering` says that the call counts on from the answer.
        """
        if not (self.shared or self.handed_out):
            return None, {}
        self._decide_rewind(names, (), is_writing=True)
        if not self.cut_off_episodes:  # asked before this writer's first point, which would change the answer
            is_resumed = self.shared and self.series_at_start
            stored_cut_off = is_resumed and self._ask_or_recall("read_cut_off_episodes", needed=False)
            self.cut_off_episodes = stored_cut_off or ({}, {})
        if (stored := self._series.get(identity)) is not None:
            is_contested = not stored.contested.isdisjoint(names)
        else:
            existed = self.series_at_start is None or identity.digest in self.series_at_start
            is_needed = numbering and existed and not self._can_recall(identity.digest)
            if (stored := self._read_series(identity, needed=is_needed) or self._recall_series(identity)) is None:
                return None, {}
            self._series[identity], is_contested = stored, stored.has_rivals
        if is_contested:
            self._take_over(identity, stored, names)
        known = list(filter(stored.positions.__contains__, names))
        return stored.episodic, dict(zip(known, map(stored.positions.pop, known), strict=True))

    def before_run_points(self, identities: list[SeriesIdentity]) -> None:
        """Call this before the writer's first point in these run-level series."""
        self._decide_rewind((), identities, is_writing=True)

    def last_points(self, identities: list[SeriesIdentity]) -> list[tuple[int, float] | None]:
        """Each run-level series' highest stored step, with its value."""
        self._decide_rewind((), identities, is_writing=False)
        known = self.series_at_start
        points = self._ask("read_last_points", needed=known is None, series=list(map(identity_to_json, identities)))
        if points is None:
            if known is None:
                # Counting from 0 would replace the stored points.
                raise MetranaStoreError(
                    f"cannot read the last step of {identities[0].key!r} ({self._outbox.failure}). Pass step=."
                )
            points = [known.get(identity.digest) if known else None for identity in identities]
        return [None if point is None else (point[0], point[1]) for point in points]

    def positions(self, identity: SeriesIdentity) -> list[list[int]]:
        """Where an RL series stands in each of the run's environments."""
        if self.pending_rewind is not None:
            self._decide_rewind(self.pending_rewind.environments, (), is_writing=False)
        stored = self._read_series(identity, needed=True)
        self._refuse_if_unanswered(stored)
        return [] if stored is None else list(map(list, stored.positions.values()))

    def environment(self, name: str) -> list[int]:
        """Its stored RL step and episode, -1 for none. One reading serves until some environment is asked for again."""
        self._decide_rewind((name,), (), is_writing=False)
        if self._environments is None or name in self._asked_about:
            self._environments = self._ask_or_recall("read_environments", needed=True)
            self._refuse_if_unanswered(self._environments)
            self._asked_about.clear()
        if self._environments is None:
            return [-1, -1]
        if len(self._asked_about) >= _MOST_ASKED_ABOUT:
            self._asked_about.clear()
        self._asked_about.add(name)
        return self._environments.get(name, [-1, -1])

    def result_series(self, prefix: str) -> list[SeriesIdentity]:
        """The stored series of results whose names begin with this; none if the store does not answer."""
        stored = map(identity_from_json, self._ask_or_recall("read_result_series", needed=False, prefix=prefix) or ())
        return [identity for identity in stored if identity.metric.startswith(prefix)]

    def _decide_rewind(self, names: Iterable[str], series: Iterable[SeriesIdentity], *, is_writing: bool) -> None:
        """The first points that this writer logs decide for good, since a later rewind would take real progress."""
        if (pending := self.pending_rewind) is None:
            return
        # Every rank reads the count of steps, so it does not tell whose the later points are.
        digests = [identity.digest for identity in series if identity.metric != TOTAL_ENV_STEPS]
        is_needed = not (pending.environments.isdisjoint(names) and pending.run_series.isdisjoint(digests))
        if is_needed or (is_writing and (names or digests)):
            pending.settle(is_needed)
            self.pending_rewind = self._environments = None

    def _read_series(self, identity: SeriesIdentity, *, needed: bool) -> _StoredSeries | None:
        answer = self._ask("read_positions", needed=needed, writer=self._writer, series=identity_to_json(identity))
        if answer is None:
            return None
        contested = set(answer["contested"])
        return _StoredSeries(answer["episodic"], answer["positions"], contested, answer["rivals"], answer["version"])

    def _can_recall(self, key: str) -> bool:
        """Not once the run is handed out, since a child may have gone on in the same environments."""
        return key in self._read_ahead and not self.handed_out

    def _recall_series(self, identity: SeriesIdentity) -> _StoredSeries | None:
        if not self._can_recall(identity.digest):
            return None
        answer = json.loads(self._read_ahead[identity.digest])
        return _StoredSeries(answer["episodic"], answer["positions"], contested=set(), has_rivals=False, version=0)

    def _ask_or_recall(self, question: str, *, needed: bool, **arguments: object) -> Any:
        """The store's answer, or in an outage the one that was read ahead."""
        can_recall = self._can_recall(question)
        answer = self._ask(question, needed=needed and not can_recall, **arguments)
        return json.loads(self._read_ahead[question]) if answer is None and can_recall else answer

    def _take_over(self, identity: SeriesIdentity, stored: _StoredSeries, names: list[str]) -> None:
        """Stop other writers from adding to the series in these environments, and learn where they left it."""
        about = {"writer": self._writer, "series": identity_to_json(identity), "names": names}
        if answer := self._ask("take_streams", needed=False, version=stored.version, **about):
            stored.episodic = answer.get("episodic", stored.episodic)
            stored.positions.update(answer.get("positions", ()))
            if not answer["rivals"]:
                stored.contested.clear()

    def _refuse_if_unanswered(self, answer: object) -> None:
        if answer is None and self.shared:
            raise MetranaStoreError(f"cannot read where the run stands: {self._outbox.failure}")

    def _ask(self, question: str, *, needed: bool, **arguments: object) -> Any:
        """The store's answer, as JSON values. None if there is no need to ask, or if the store does not answer.

        An answer that is `needed` is waited for during an outage.
        """
        outbox, needed = self._outbox, needed and self.shared
        if not (self.shared or self.handed_out) or (outbox.failure is not None and not needed):
            return None

        def ask() -> object:
            try:
                return self._link.ask(question, run=self._run, **arguments)
            except Exception as error:
                outbox.note_failure(error)
                return None

        while (answer := self._flusher.call(ask)) is None and needed:
            is_overdue = time.monotonic() > outbox.failing_since + OUTAGE_PATIENCE_SECS
            if outbox.gone or outbox.refused or outbox.failure is None or is_overdue:
                if not self._warned:
                    self._warned = True
                    warn(
                        f"cannot read where the resumed run stands ({outbox.failure}). Points that turn out not to "
                        "follow the stored ones will go to a sibling run."
                    )
                break
            time.sleep(_RETRY_SECS)
        return answer
