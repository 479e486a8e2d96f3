"""Reading where a run stands, for a writer that is not its first."""

import time
from typing import Any

from metrana.model.errors import MetranaStoreError
from metrana.model.series import SeriesIdentity
from metrana.store.records.wire import identity_to_json
from metrana.write.calls.dispatch import RunSeries
from metrana.write.calls.streams import Series
from metrana.write.sending.flusher import Flusher
from metrana.write.sending.link import Link
from metrana.write.sending.outbox import Outbox, warn

OUTAGE_PATIENCE_SECS = 30.0  # how long into an outage a caller that needs the store keeps waiting


class Resumption:
    """Asks the store, on the flusher's thread, and only if somebody else can have written to the run."""

    def __init__(self, run: str, writer: str, link: Link, outbox: Outbox, flusher: Flusher) -> None:
        self.shared = False  # the run has, or has had, another writer
        self.handed_out = False  # it may have: this writer's run was pickled, or its process forked
        # By digest, the run's series when this writer began, with each run-level one's last point. None if unknown.
        self.series_at_start: dict[str, list[Any] | None] | None = {}
        self._run = run
        self._writer = writer
        self._link = link
        self._outbox = outbox
        self._flusher = flusher
        self._environments: dict[str, list[int]] | None = None
        self._asked_about: set[str] = set()
        self._warned = False

    def streams(self, series: Series, names: list[str], numbering: bool) -> None:
        """Before the writer's first point in these environments."""
        contested = not series.contested.isdisjoint(names)
        answer = None
        if series.stored is None:
            existed = self.series_at_start is None or series.identity.digest in self.series_at_start
            if answer := self._read_positions(series.identity, needed=numbering and existed):
                series.contested, contested = set(answer["contested"]), answer["rivals"]
        if contested:
            about = {"writer": self._writer, "series": identity_to_json(series.identity)}
            self._learn(series, answer)
            answer = self._ask("take_streams", needed=False, names=names, **about)
        self._learn(series, answer)

    def run_series(self, unread: list[RunSeries]) -> None:
        known = self.series_at_start
        identities = [identity_to_json(series.identity) for series in unread]
        points = self._ask("read_last_points", needed=known is None, series=identities)
        if points is None and known is None:
            # Counting from 0 would replace the stored points.
            raise MetranaStoreError(
                f"cannot read the last step of {unread[0].identity.key!r} ({self._outbox.failure}). Pass step=."
            )
        for index, series in enumerate(unread):
            series.resumed = True
            point = points[index] if points else known and known.get(series.identity.digest)
            if point and point[0] > series.step:
                series.reach(*point)

    def positions(self, identity: SeriesIdentity) -> list[list[int]]:
        answer = self._require(self._read_positions(identity, needed=True))
        return list(answer["positions"].values()) if answer else []

    def environment(self, name: str) -> list[int]:
        """Its stored RL step and episode, -1 for none. One reading serves until some environment is asked for again."""
        if self._environments is None or name in self._asked_about:
            self._environments = self._require(self._ask("read_environments", needed=True))
            self._asked_about.clear()
        self._asked_about.add(name)
        return (self._environments or {}).get(name, [-1, -1])

    def _learn(self, series: Series, answer: Any) -> None:
        if not answer:
            return
        if series.stored is None:
            series.stored = {}
        series.stored.update(answer["positions"])
        if series.episodic is None:
            series.episodic = answer["episodic"]

    def _require(self, answer: Any) -> Any:
        if answer is None and self.shared:
            raise MetranaStoreError(f"cannot read where the run stands: {self._outbox.failure}")
        return answer

    def _read_positions(self, identity: SeriesIdentity, *, needed: bool) -> Any:
        return self._ask("read_positions", needed=needed, writer=self._writer, series=identity_to_json(identity))

    def _ask(self, question: str, *, needed: bool, **arguments: Any) -> Any:
        """None if there is no need to ask, or the store does not answer."""
        outbox, needed = self._outbox, needed and self.shared
        if not (self.shared or self.handed_out) or (outbox.failure is not None and not needed):
            return None

        def ask() -> Any:
            try:
                return self._link.ask(question, run=self._run, **arguments)
            except Exception as error:
                outbox.note_failure(error)
                return None

        while (answer := self._flusher.call(ask)) is None and needed:
            if outbox.gone or outbox.failure is None or time.monotonic() > outbox.failing_since + OUTAGE_PATIENCE_SECS:
                if not self._warned:
                    self._warned = True
                    warn(
                        f"cannot read where the resumed run stands ({outbox.failure}). Points that turn out not to "
                        "follow the stored ones will go to a sibling run."
                    )
                break
            time.sleep(0.25)
        return answer
