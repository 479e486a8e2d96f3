"""Reading where a run stands, for a writer that is not its first."""

import time
from collections.abc import Sequence
from typing import Any

from metrana.model.errors import MetranaStoreError
from metrana.model.series import SeriesIdentity
from metrana.store.names import identity_to_json
from metrana.write.sending.flusher import Flusher
from metrana.write.sending.link import Link
from metrana.write.sending.outbox import Outbox, warn

OUTAGE_PATIENCE_SECS = 30.0  # how long into an outage a caller that needs the store keeps waiting

Positions = dict[str, Sequence[int]]  # by environment: the episode, env step and RL step of a stream's last point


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
        self._series: dict[SeriesIdentity, dict[str, Any]] = {}  # what `read_positions` answered
        self._environments: dict[str, list[int]] | None = None
        self._asked_about: set[str] = set()
        self._warned = False

    def streams(self, identity: SeriesIdentity, names: list[str], numbering: bool) -> tuple[bool | None, Positions]:
        """Whether the stored series has episodes, and where it stands in those of these environments that have it.

        Ask once, before the writer's first point in them. `numbering` says that the call counts on from the answer.
        """
        if not (self.shared or self.handed_out):
            return None, {}
        if (stored := self._series.get(identity)) is None:
            existed = self.series_at_start is None or identity.digest in self.series_at_start
            if (stored := self._read_positions(identity, needed=numbering and existed)) is None:
                return None, {}
            stored["contested"] = set(stored["contested"])
            self._series[identity], contested = stored, stored["rivals"]
        else:
            contested = not stored["contested"].isdisjoint(names)
        positions = stored["positions"]
        if contested:
            about = {"writer": self._writer, "series": identity_to_json(identity), "names": names}
            if taken := self._ask("take_streams", needed=False, version=stored["version"], **about):
                stored["episodic"] = taken.get("episodic", stored["episodic"])
                positions.update(taken.get("positions", ()))
                if not taken["rivals"]:
                    stored["contested"].clear()
        found = list(filter(positions.__contains__, names))
        return stored["episodic"], dict(zip(found, map(positions.pop, found), strict=True))

    def last_points(self, identities: list[SeriesIdentity]) -> list[tuple[int, float] | None]:
        """Each run-level series' highest stored step, with its value."""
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
        answer = self._require(self._read_positions(identity, needed=True))
        return list(map(list, answer["positions"].values())) if answer else []

    def environment(self, name: str) -> list[int]:
        """Its stored RL step and episode, -1 for none. One reading serves until some environment is asked for again."""
        if self._environments is None or name in self._asked_about:
            self._environments = self._require(self._ask("read_environments", needed=True))
            self._asked_about.clear()
        self._asked_about.add(name)
        return (self._environments or {}).get(name, [-1, -1])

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
