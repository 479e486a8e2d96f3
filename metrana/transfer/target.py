"""A run that is being imported into: checks that say which line is at fault, then the writes."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import sqlalchemy as sa

from metrana.model.attributes import encode_attribute
from metrana.store import tables
from metrana.store.records.applying import DoesNotFitError
from metrana.store.records.batch import now_micros
from metrana.store.runs.importing import RunImport
from metrana.store.runs.rows import RunRow, update_run
from metrana.transfer.batches import as_batch, is_stepwise
from metrana.transfer.contents import plain_points
from metrana.transfer.ledger import Ledger
from metrana.transfer.points import ABSENT, NO_TIME, Catalog, Chunk, join, starts_of_groups
from metrana.transfer.problems import ANOTHER_NAME, REPLACE, Place, option
from metrana.transfer.sorting import STREAM_ORDER, in_order
from metrana.write.calls.flattening import flatten_attributes
from metrana.write.calls.validation import check_name

# What to do about two values at one position. Unless it is refused, the later wins.
Repeats = Literal["refuse", "warn", "replace"]


class Target:
    def __init__(self, connection: sa.Connection, run: RunRow, *, is_new: bool) -> None:
        self.connection, self.run_id, self.name = connection, run.id, run.name
        self.added = 0
        self._writer = RunImport(connection, run)
        self._is_new = is_new
        self._times = [] if is_new else [run.created_at, run.heartbeat_at]
        self._earlier_series: list[str] = []
        self._warned = False

    def ledger(self, source: str, place: Place) -> Ledger:
        with place.blamed():
            check_name("a file's name", source)
        return Ledger(self.connection, self.run_id, self.name, source, place)

    def began_by(self, timestamp: int) -> None:
        """The run's start and end are the earliest and latest times known of it."""
        self._times = [min([*self._times, timestamp]), max([*self._times, timestamp])]

    def set_config(self, config: Mapping[str, Any], place: Place) -> None:
        """A run keeps the config that it was first imported with."""
        if self._is_new:
            with place.blamed():
                self._writer.write_run_attributes(flatten_attributes(config, "config"))

    def set_environment_attributes(self, environment: str, values: Mapping[str, str]) -> None:
        versions = ((environment, path, 0, None, encode_attribute(value)) for path, value in values.items())
        self._writer.write_env_attributes(versions)

    def rewind(self, rl_step: int) -> None:
        self._save_times()
        self._writer.rewind(rl_step)

    def start_file(self) -> None:
        """Only series that exist by now can hold points that the next file repeats."""
        self._earlier_series = list(
            self.connection.scalars(sa.select(tables.series.c.digest).filter_by(run_id=self.run_id))
        )
        self._warned = False

    def write(self, chunk: Chunk, catalog: Catalog, place: Place, repeats: Repeats) -> None:
        """`chunk` is in STREAM_ORDER."""
        if repeats != "replace":
            self._check_repeats(self._with_stored(chunk, catalog), catalog, place, repeats)
        chunk = chunk[np.roll(starts_of_groups(*(chunk[key] for key in STREAM_ORDER)), -1)]
        _check_steps(chunk, catalog, place)
        chunk["timestamp"][chunk["timestamp"] == NO_TIME] = now_micros() // 1000
        self.began_by(int(chunk["timestamp"].min()))
        self.began_by(int(chunk["timestamp"].max()))
        try:
            self._writer.write(as_batch(chunk, catalog))
        except DoesNotFitError as error:
            raise place.error(
                f"its points do not fit those before them in the run {self.name!r}: {error}. If earlier rows have "
                f"been added to the file, start the run afresh with {REPLACE}"
            ) from error
        self.added += len(chunk)

    def finish(self) -> None:
        self._writer.finish()
        self._save_times()

    def _save_times(self) -> None:
        if self._times:
            update_run(self.connection, self.run_id, created_at=self._times[0], heartbeat_at=self._times[1])

    def _with_stored(self, chunk: Chunk, catalog: Catalog) -> Chunk:
        """The chunk, and the stored run-level and episode points within each of its streams' ranges."""
        earlier = set(self._earlier_series)
        plain = chunk[~is_stepwise(chunk)] if earlier else chunk[:0]
        first = np.flatnonzero(starts_of_groups(plain["series"], plain["environment"]))
        stored: list[Chunk] = []
        for stream in np.split(plain, first)[1:]:
            digest = catalog.series.keys[stream["series"][0]].identity.digest
            if digest not in earlier:
                continue
            table, axis, where = tables.run_points, "step", []
            if (environment := stream["environment"][0]) != ABSENT:
                table, axis = tables.episode_points, "episode"
                name = catalog.environments.keys[environment]
                where.append(table.c.environment_id == self._id_of(tables.environments, name=name))
            where.append(table.c.series_id == self._id_of(tables.series, digest=digest))
            where.append(table.c[axis].between(int(stream[axis][0]), int(stream[axis][-1])))
            for found in plain_points(self.connection, table, *where):
                found["series"], found["environment"] = stream["series"][0], environment
                stored.append(found[np.isin(found[axis], stream[axis])])
        return in_order(join([*stored, chunk]), STREAM_ORDER) if stored else chunk

    def _id_of(self, table: sa.Table, **name: str) -> sa.ScalarSelect[int]:
        return sa.select(table.c.id).filter_by(run_id=self.run_id, **name).scalar_subquery()

    def _check_repeats(self, chunk: Chunk, catalog: Catalog, place: Place, repeats: Repeats) -> None:
        same_position = ~starts_of_groups(*(chunk[key] for key in STREAM_ORDER))
        differs = same_position & starts_of_groups(chunk["value"].view(np.int64))
        if self._warned or not differs.any():
            return
        earlier, later = chunk[differs.argmax() - 1], chunk[differs.argmax()]
        is_stored = earlier["line"] == ABSENT
        other = f"the run {self.name!r} has" if is_stored else f"{place.unit} {earlier['line']} has"
        cause = f"{_describe(later, catalog)} is {later['value']}, but {other} {earlier['value']} there"
        if repeats == "warn":
            self._warned = True
            place.warn(f"{cause}. Wherever a step repeats, the later value is kept", later["line"])
        elif is_stored:
            raise place.error(
                f"{cause}. If this file is another run, import it alone, with {ANOTHER_NAME}", later["line"]
            )
        else:
            how = f"{option('--label NAME', 'labels=[...]')} or a role, with {option('--column', 'columns=')}"
            raise place.error(f"{cause}. If a column tells the two apart, make it a label with {how}", later["line"])


def _check_steps(chunk: Chunk, catalog: Catalog, place: Place) -> None:
    stepwise = is_stepwise(chunk)
    mixed = stepwise & starts_of_groups(chunk["episode"] == ABSENT) & ~starts_of_groups(chunk["series"])
    backwards = stepwise & ~starts_of_groups(chunk["series"], chunk["environment"])
    backwards[1:] &= chunk["rl_step"][1:] < chunk["rl_step"][:-1]
    if not (faulty := mixed | backwards).any():
        return
    earlier, later = chunk[faulty.argmax() - 1], chunk[faulty.argmax()]
    if mixed[faulty.argmax()]:
        without, with_ = sorted((earlier, later), key=lambda point: point["episode"])
        cause = f"{_describe(without, catalog)} has no episode, but the same series has one in {place.unit}"
        raise place.error(f"{cause} {with_['line']}", without["line"])
    raise place.error(
        f"{_describe(later, catalog)} has RL step {later['rl_step']}, but the step before it, in {place.unit} "
        f"{earlier['line']}, has RL step {earlier['rl_step']}. RL steps cannot go back",
        later["line"],
    )


def _describe(point: Any, catalog: Catalog) -> str:
    parts = [f"{name} {point[name]}" for name in ("episode", "step") if point[name] != ABSENT]
    if point["environment"] != ABSENT:
        parts.insert(0, f"environment {catalog.environments.keys[point['environment']]!r}")
    return f"{catalog.series.keys[point['series']].identity.key!r} at {', '.join(parts)}"
