"""A run that files are imported into: checks that say which line is at fault, then the writes."""

from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
import sqlalchemy as sa

from metrana.model.attributes import StoredAttribute
from metrana.model.clock import now_micros
from metrana.model.series import SeriesIdentity
from metrana.store import public_tables as tables
from metrana.store.records.kind import DoesNotFitError
from metrana.store.runs.importing import RunImport
from metrana.store.runs.rows import RunRow, update_run
from metrana.store.runs.stored_points import count_points, stream_points
from metrana.transfer.chunks import (
    ABSENT,
    NO_TIME,
    Chunk,
    Codebook,
    as_batch,
    chunk_of,
    is_stepwise,
    join,
    starts_of_groups,
)
from metrana.transfer.problems import A_LABEL, ANOTHER_NAME, REPLACE, Place, option
from metrana.transfer.sorting import STREAM_ORDER, in_order

# What to do about two values at one position. Unless it is refused, the later wins.
Repeats = Literal["refuse", "warn", "replace"]


class Target:
    def __init__(self, connection: sa.Connection, run: RunRow, *, is_new: bool) -> None:
        self.connection, self.run, self.is_new = connection, run, is_new
        self.writer = RunImport(connection, run)
        self.has_config = not is_new
        self.times = [] if is_new else [run.created_at, run.heartbeat_at]  # the run spans all that are known of it
        self._old_points = 0 if is_new else count_points(connection, run.id)
        self._earlier_series, self._warned = set[SeriesIdentity](), False

    def set_config(self, config: Mapping[str, StoredAttribute]) -> None:
        """A run keeps the config that it was first imported with."""
        if config and not self.has_config:
            self.writer.write_run_attributes(config)
            self.has_config = True

    def rewind(self, rl_step: int, kept: Iterable[Chunk] = (), codebook: Codebook | None = None) -> int:
        """Move what lies after this RL step to a sibling run, and give the number of points that the run has lost.

        `kept` are stored points after that step, in STREAM_ORDER, which the run is to hold as well as the sibling.
        """
        if before := self.finish() + self._old_points:
            self.writer.rewind(rl_step)
        for chunk in kept:
            self.writer.write(as_batch(chunk, codebook or Codebook()))
        self.writer.finish()
        after = count_points(self.connection, self.run.id)
        self._old_points = min(self._old_points, after)
        return before - after

    def stored(self, codebook: Codebook, series: int, environment: int, first: int = 0, last: int = 2**62) -> Chunk:
        """The stored points of a run-level series between two steps, or of an `EPISODE` one between two episodes."""
        name = None if environment == ABSENT else codebook.environments.keys[environment]
        digest = codebook.series.keys[series].identity.digest
        stored = join(list(map(chunk_of, stream_points(self.connection, self.run.id, digest, name, first, last))))
        stored["series"], stored["environment"] = series, environment
        return stored

    def write(self, chunk: Chunk, codebook: Codebook, place: Place, repeats: Repeats, *, starts_file: bool) -> None:
        """`chunk` is in STREAM_ORDER."""
        if starts_file:  # only series that exist by now can hold points that the file repeats
            self._earlier_series, self._warned = series_of(self.connection, self.run.id), False
        if repeats != "replace" and not self._warned:
            self._check_repeats(chunk, codebook, place, repeats)
        chunk = chunk.take(np.flatnonzero(np.roll(starts_of_groups(*(chunk[key] for key in STREAM_ORDER)), -1)))
        _check_steps(chunk, codebook, place)
        chunk["timestamp"][chunk["timestamp"] == NO_TIME] = now_micros() // 1000
        self.times += int(chunk["timestamp"].min()), int(chunk["timestamp"].max())
        try:
            self.writer.write(as_batch(chunk, codebook))
        except DoesNotFitError as error:
            how = f"If earlier rows have been added to the file, start the run afresh with {REPLACE}"
            raise place.conflict(f"its points do not fit the run {self.run.name!r}: {error}. {how}") from error

    def finish(self) -> int:
        """Write what is held back, and give the number of points that the run has gained."""
        self.writer.finish()
        if self.times:
            update_run(self.connection, self.run.id, created_at=min(self.times), heartbeat_at=max(self.times))
        return count_points(self.connection, self.run.id) - self._old_points

    def _check_repeats(self, chunk: Chunk, codebook: Codebook, place: Place, repeats: Repeats) -> None:
        plain, stored = chunk[~is_stepwise(chunk)] if self._earlier_series else chunk[:0], []
        for stream in np.split(plain, np.flatnonzero(starts_of_groups(plain["series"], plain["environment"])))[1:]:
            series, environment = int(stream["series"][0]), int(stream["environment"][0])
            if codebook.series.keys[series].identity in self._earlier_series:
                axis = "step" if environment == ABSENT else "episode"
                stored.append(self.stored(codebook, series, environment, int(stream[axis][0]), int(stream[axis][-1])))
        chunk = in_order(join([*stored, chunk]), STREAM_ORDER) if stored else chunk
        same_position = ~starts_of_groups(*(chunk[key] for key in STREAM_ORDER))
        differs = same_position & starts_of_groups(chunk["value"].view(np.int64))
        if not (differs := differs & ~np.isin(chunk["series"], list(codebook.repeating))).any():
            return
        earlier, later = chunk[differs.argmax() - 1], chunk[differs.argmax()]
        is_stored = earlier["line"] == ABSENT
        other = f"the run {self.run.name!r} has" if is_stored else f"{place.unit} {earlier['line']} has"
        cause = f"{_describe(later, codebook)} is {later['value']}, but {other} {earlier['value']} there"
        if repeats == "warn":
            self._warned = True
            return place.warn(f"{cause}. Wherever a step repeats, the later value is kept", later["line"])
        if is_stored:
            way_out = f"If this file is another run, import it alone, with {ANOTHER_NAME}"
            raise place.conflict(f"{cause}. {way_out}", later["line"])
        way_out = f"If a column tells the two apart, use {A_LABEL}, or give it a role: {option('--column', 'columns=')}"
        raise place.error(f"{cause}. {way_out}", later["line"])


def series_of(connection: sa.Connection, run_id: int) -> set[SeriesIdentity]:
    rows = connection.execute(sa.select(*tables.series.c["metric", "scale", "labels"]).filter_by(run_id=run_id))
    return {SeriesIdentity.from_row(*row) for row in rows}


def _check_steps(chunk: Chunk, codebook: Codebook, place: Place) -> None:
    stepwise = is_stepwise(chunk)
    mixed = stepwise & starts_of_groups(chunk["episode"] == ABSENT) & ~starts_of_groups(chunk["series"])
    backwards = stepwise & ~starts_of_groups(chunk["series"], chunk["environment"])
    backwards[1:] &= chunk["rl_step"][1:] < chunk["rl_step"][:-1]
    if mixed.any():
        without, with_ = np.sort(chunk[mixed.argmax() - 1 :][:2], order="episode")
        cause = f"{_describe(without, codebook)} has no episode, but the same series has one in {place.unit}"
        raise place.error(f"{cause} {with_['line']}", without["line"])
    if backwards.any():
        earlier, later = chunk[backwards.argmax() - 1 :][:2]
        before = f"the step before it, in {place.unit} {earlier['line']}, has RL step {earlier['rl_step']}"
        cause = f"{_describe(later, codebook)} has RL step {later['rl_step']}, but {before}. RL steps cannot go back"
        raise place.error(cause, later["line"])


def _describe(point: np.void, codebook: Codebook) -> str:
    parts = [f"{name} {point[name]}" for name in ("episode", "step") if point[name] != ABSENT]
    if point["environment"] != ABSENT:
        parts.insert(0, f"environment {codebook.environments.keys[point['environment']]!r}")
    return f"{codebook.series.keys[point['series']].identity.key!r} at {', '.join(parts)}"
