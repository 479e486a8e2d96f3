"""Taking one run from an offline folder to a store: what its jobs asked and sent, in the order in which they did.

The store recognises whatever it has had before, so a sync may be killed at any moment, and several may run at once.
"""

import contextlib
import heapq
import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from metrana.store.databases.sqlite_connections import BUSY_TIMEOUT_SECS
from metrana.store.location import StoreLocation
from metrana.store.offline.files import REQUEST, IncompleteError, Request, RunFiles, publish_file
from metrana.store.offline.journal import Frame, Part, Seal
from metrana.store.records.batch import Batch, Envelope
from metrana.store.runs.delivery import RunGoneError
from metrana.write.sending.connecting import open_link
from metrana.write.sending.link import Link
from metrana.write.sending.outbox import gap_warning, warn
from metrana.write.sending.spool import Spool

_WAY_OUT = "What follows stays in the folder. To store it with a gap, pass --allow-gaps (allow_gaps=True)"


class Cursor(NamedTuple):
    """How much of a writer's files the store has."""

    part: int = 0  # 0 until it has the writer's opening
    offset: int = 0
    sequence: int = 0
    closed: bool = False


class Stored(NamedTuple):
    """A batch that was new to the store."""

    run_name: str
    points: int


_Step = tuple[int, Callable[[], Stored | None]]  # a time, and what to do when its turn comes


class _StoreIsBehindError(Exception):
    """The store lacks some of what the cursors say it has, as one that was restored from a backup does."""


class RunSync:
    # What `synced.json` keeps from one sync to the next.
    _synced_to: str | None
    _rewinds_done: int
    _cursors: dict[str, Cursor]

    def __init__(self, files: RunFiles, location: StoreLocation, link: Link, *, allow_gaps: bool) -> None:
        self._files, self._location, self._link, self._allow_gaps = files, location, link, allow_gaps
        self.creation = files.creation()
        self._uid: str = self.creation.arguments["run"]
        self._links: dict[str, Link] = {}  # by writer, since each link caches one writer's ids
        self._rewinds: list[Request] = []
        self._stored: dict[str, Any] | None = None  # `read_delivered`'s answer, kept up to date during a pass
        self._has_warned = False
        self._read_progress()

    def deliver(self, spools: list[Spool]) -> Iterator[Stored | None]:
        """One pass over what is there now, a step at a time. With nothing new, it does not touch the store."""
        self._stored, before = None, self._progress()
        try:
            try:
                yield from self._deliver(spools)
            except _StoreIsBehindError:
                yield from self._deliver(spools)
        finally:
            if self._progress() != before:
                self._write_progress()

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def _deliver(self, spools: list[Spool]) -> Iterator[Stored | None]:
        if self._synced_to is None:
            self._state()
        writers, latest = self._files.listing()
        if latest > len(self._rewinds) or not self._rewinds:
            self._rewinds = self._files.rewinds(self.creation, latest)
        folders = [self._files.path / uid for uid in writers if not self._cursors.get(uid, Cursor()).closed]
        numbers = range(self._rewinds_done + 1, len(self._rewinds) + 1)
        rewinds = [(self._rewinds[number - 1].at, partial(self._rewind_up_to, number)) for number in numbers]
        queues: list[Iterable[_Step]] = [rewinds, *map(self._claims_of, folders), *map(self._steps_of, folders)]
        for _, step in heapq.merge(*queues, key=lambda step: step[0]):
            yield step()
        for spool in spools:  # what a job could not write to the folder
            for envelope, batch in spool.batches():
                self._need({envelope.writer: envelope.sequence - 1}, f"the batches before those in {spool.folder}")
                yield self._send(envelope, batch)

    def _claims_of(self, folder: Path) -> Iterator[_Step]:
        for path in sorted(folder.glob("claim-*.json")):
            yield int(path.stem.removeprefix("claim-")), partial(self._claim, path)

    def _steps_of(self, folder: Path) -> Iterator[_Step]:
        cursor, at = self._cursors.get(folder.name, Cursor()), 0
        if not cursor.part and (folder / REQUEST).exists():
            opening = Request.read(folder / REQUEST)
            yield opening.at, partial(self._open, folder.name, opening)
        part, offset = Part(folder, max(cursor.part, 1)), cursor.offset
        while True:
            seal = part.seal()  # first, so that the frames that it counts are there by the time they are read
            for frame in [frame for frame, _ in part.frames(offset)]:
                yield (
                    (at := frame.sealed_at),
                    partial(self._send_frame, part, frame, is_after_damage=frame.start > offset),
                )
                offset = frame.end if frame.sequence or frame.start == offset else offset
            if seal is None:
                return
            yield at, partial(self._leave_part, part, seal)
            if seal.standing.closed:
                return
            part, offset = part.next, 0

    def _open(self, writer: str, opening: Request) -> None:
        self._ask(opening)
        self._cursors[writer] = Cursor(part=1)

    def _claim(self, path: Path) -> None:
        try:
            self._ask(Request.read(path))
        except IncompleteError:
            if path.exists():  # or else another sync has seen to it
                raise
        path.unlink(missing_ok=True)

    def _rewind_up_to(self, number: int) -> None:
        state = self._state()
        if number > len(self._rewinds):
            self._rewinds = self._files.rewinds(self.creation, number)
        for count, request in enumerate(self._rewinds[:number]):
            if count == len(state["rewinds"]) and self._count_shared_rewinds() == count:
                self._ask(request)
                state = self._state(again=True)
        self._rewinds_done = max(self._rewinds_done, number)

    def _count_shared_rewinds(self) -> int:
        """How many rewinds the store and the folder have in common, from the first on."""
        pairs = zip(self._state()["rewinds"], self._rewinds, strict=False)
        agree = [rl_step == request.arguments["rl_step"] for rl_step, request in pairs]
        return [*agree, False].index(False)

    def _send_frame(self, part: Part, frame: Frame, *, is_after_damage: bool) -> Stored | None:
        writer, stored = part.folder.name, None
        if is_after_damage:
            if not frame.sequence:
                return None  # a heartbeat does not tell whether a batch is missing before it
            self._need({writer: frame.sequence - 1}, f"what is damaged in {part.path}")
        if not 0 < frame.sequence <= self._state()["sequences"].get(writer, 0):
            try:
                envelope, batch = part.read(frame)
            except FileNotFoundError:  # another sync has delivered it, perhaps to another store
                self._need({writer: frame.sequence}, str(part.path))
            else:
                stored = self._send(envelope, batch)
        self._cursors[writer] = Cursor(part.number, frame.end, self._state()["sequences"].get(writer, 0))
        return stored

    def _send(self, envelope: Envelope, batch: Batch) -> Stored | None:
        if envelope.rewinds > min(self._rewinds_done, len(self._state()["rewinds"])):
            self._rewind_up_to(envelope.rewinds)
        envelope = envelope._replace(rewinds=min(envelope.rewinds, self._count_shared_rewinds()))
        if envelope.writer not in self._links:
            self._links[envelope.writer] = open_link(self._location, insist=True)
        receipt = self._links[envelope.writer].deliver(envelope, batch, late=True, patience=BUSY_TIMEOUT_SECS)
        sequences = self._state()["sequences"]
        sequences[envelope.writer] = max(sequences.get(envelope.writer, 0), envelope.sequence)
        if envelope.closing:
            self._links.pop(envelope.writer).close()
        if receipt.skipped:
            warn(gap_warning(receipt))
        if receipt.displaced and receipt.applied and batch.points and not self._has_warned:
            self._has_warned = True
            warn(f"a job is no longer the writer of the run {receipt.run_name!r}: {receipt.displaced}")
        return Stored(receipt.run_name, batch.points) if receipt.applied else None

    def _leave_part(self, part: Part, seal: Seal) -> None:
        writer = part.folder.name
        self._need({writer: seal.standing.sequence}, f"all of {part.path}, which is missing, half-written or damaged")
        if not self._allow_gaps or _is_whole(part, seal):
            part.path.unlink(missing_ok=True)
        self._cursors[writer] = Cursor(
            part.number + 1, 0, self._state()["sequences"].get(writer, 0), seal.standing.closed
        )

    def _ask(self, request: Request) -> None:
        self._state()
        self._need(request.after, "all that earlier jobs logged, since one of their files is half-written or damaged")
        self._link.ask(request.question, **request.arguments)

    def _need(self, sequences: dict[str, int], what: str) -> None:
        """Go no further unless the store has these writers' batches up to these numbers."""
        for again in (False, True):
            stored = self._state(again=again)["sequences"]
            if self._allow_gaps or all(stored.get(writer, 0) >= number for writer, number in sequences.items()):
                return
        raise IncompleteError(f"the store does not have {what}. {_WAY_OUT}")

    def _state(self, *, again: bool = False) -> dict[str, Any]:
        """What the store has of the run, which is created there if it is new."""
        if self._stored is None or again:
            try:
                self._stored = self._link.ask("read_delivered", run=self._uid)
            except RunGoneError:
                self._stored = self._create()
            if self._synced_to != str(self._location):
                self._synced_to = str(self._location)
                self._write_progress()
            if any(self._stored["sequences"].get(uid, 0) < one.sequence for uid, one in self._cursors.items()):
                self._cursors, self._rewinds_done = {}, 0
                raise _StoreIsBehindError
        return self._stored

    def _create(self) -> dict[str, Any]:
        if self._synced_to is not None and not self._allow_gaps:
            raise IncompleteError(
                f"its beginning went to {self._synced_to}, and this store does not have it: it was deleted, or this is "
                f"another store. {_WAY_OUT}. To discard it, delete {self._files.path}"
            )
        try:
            self._link.ask("create_run", **self.creation.arguments)
        except Exception as error:  # another sync may have created it at the same moment
            with contextlib.suppress(RunGoneError):
                return self._link.ask("read_delivered", run=self._uid)
            raise error
        state = self._link.ask("read_delivered", run=self._uid)
        if state["name"] != (name := self.creation.arguments["name"]):
            warn(f"the store already had a run {name!r}, so the one in the folder is stored as {state['name']!r}")
        return state

    def _progress(self) -> list[Any]:
        return [self._synced_to, self._rewinds_done, dict(self._cursors)]

    def _write_progress(self) -> None:
        with contextlib.suppress(OSError):  # on a full disk, a sync is just what frees some space
            publish_file(self._files.path / "synced.json", json.dumps(self._progress()).encode(), durable=False)

    def _read_progress(self) -> None:
        """It only saves work, so without it the run is gone through from its start."""
        try:
            synced_to, rewinds, cursors = json.loads((self._files.path / "synced.json").read_bytes())
        except (FileNotFoundError, ValueError):
            synced_to, rewinds, cursors = None, 0, {}
        self._synced_to, self._rewinds_done = synced_to, rewinds
        self._cursors = {writer: Cursor(*fields) for writer, fields in cursors.items()}


def _is_whole(part: Part, seal: Seal) -> bool:
    return sum(frame.end - frame.start for frame, _ in part.frames(0)) >= seal.length
