"""Writing columns of points straight into a run, for importers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.model.attributes import StoredAttribute
from metrana.model.errors import MetranaValidationError
from metrana.model.series import SeriesIdentity
from metrana.store.batch import Batch, EnvironmentAttribute, RunAttribute, RunPoints, now_micros
from metrana.store.points import Points, grouped, in_order
from metrana.store.rewinding import rewind
from metrana.store.runs import RunRow, next_generation, select_run
from metrana.store.tables import NO_EPISODE, runs
from metrana.store.writing import RunWriter


class RunImport:
    """Writes to a run at once, inside one transaction that the caller owns. Call `finish` before committing.

    Names and the range of positions are the caller's to check. Steps that go back raise `MetranaValidationError`.
    """

    def __init__(self, connection: sa.Connection, run: RunRow) -> None:
        self._connection = connection
        self._writer = RunWriter(run.id)
        next_generation(connection, run.id)

    def write_steps(self, series: SeriesIdentity, environments: Sequence[str], points: Points) -> None:
        """`points.environment` indexes `environments`. They may interleave; each one's points must be in order.

        A non-episodic series has `NO_EPISODE` for every episode.
        """
        points = _prepared(points)
        if not in_order(points):
            raise MetranaValidationError(f"{series.key!r} goes back in (episode, env_step) or in rl_step")
        if 0 < np.count_nonzero(points.episode == NO_EPISODE) < len(points.episode):
            raise MetranaValidationError(f"{series.key!r} has points with an episode and points without")
        self._write(Batch(_streams(series, environments, points), steps=points))

    def write_episodes(self, series: SeriesIdentity, environments: Sequence[str], points: Points) -> None:
        """As `write_steps`, but in any order; `env_step` is ignored, and the same episode replaces."""
        points = _prepared(points)
        self._write(Batch(_streams(series, environments, points), episodes=points))

    def write_run_points(
        self, series: SeriesIdentity, step: Any, value: Any, timestamp: Any, rl_step: Any = None
    ) -> None:
        """Arrays, or scalars that stand for all points. A rewind goes by `rl_step`, by default the step itself."""
        values = np.array(value, dtype=np.float64, ndmin=1)
        integers = (0, step, step if rl_step is None else rl_step, timestamp, now_micros())
        columns: list[Any] = [np.broadcast_to(np.asarray(column, dtype=np.int64), values.shape) for column in integers]
        if len(values):
            self._write(Batch(run_series={0: series}, run_points=RunPoints(*columns, values)))  # type: ignore[call-arg]

    def write_env_attributes(self, versions: Iterable[tuple[str, str, int, int | None, StoredAttribute]]) -> None:
        """Each is (environment, path, episode, rl_step, value). Within an episode the later one wins."""
        now = now_micros()
        self._write(Batch(environment_attributes=[EnvironmentAttribute(*version, now) for version in versions]))

    def write_run_attributes(self, values: Mapping[str, StoredAttribute]) -> None:
        """Tags are the string set `sys/tags`."""
        now = now_micros()
        self._write(Batch(run_attributes=[RunAttribute(path, None, value, now) for path, value in values.items()]))

    def describe(self, metric: str, description: str) -> None:
        self._write(Batch(descriptions={metric: description}))

    def rewind(self, rl_step: int) -> None:
        """Move what lies after this RL step to a sibling run."""
        self.finish()
        run = select_run(self._connection, runs.c.id == self._writer.run_id)
        assert run is not None
        rewind(self._connection, run, rl_step)
        self._writer = RunWriter(run.id)

    def finish(self) -> None:
        """Merge the last small segments."""
        self._writer.merge(self._connection)

    def _write(self, batch: Batch) -> None:
        self._writer.write(self._connection, batch)


def _prepared(points: Points) -> Points:
    # Copies, since the writer remembers recent points.
    columns: list[Any] = [np.array(column, dtype=np.int64) for column in points[:-1]]
    columns.append(np.array(points.value, dtype=np.float64))
    return grouped(Points(*columns))


def _streams(series: SeriesIdentity, environments: Sequence[str], points: Points) -> dict[int, Any]:
    return {index: (series, environments[index]) for index in np.unique(points.environment).tolist()}
