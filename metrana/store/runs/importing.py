"""Writing columns of points straight into a run, for importers."""

from collections.abc import Iterable, Mapping

import sqlalchemy as sa

from metrana.model.attributes import StoredAttribute
from metrana.model.clock import now_micros
from metrana.model.errors import MetranaValidationError
from metrana.store.ids import SeriesLimit, series_digests
from metrana.store.points import first_out_of_order
from metrana.store.records.batch import Batch, finish_writing
from metrana.store.records.contexts import WriteContext, next_generation
from metrana.store.records.environment_attributes import EnvironmentAttributes
from metrana.store.records.kind import write_records
from metrana.store.records.run_attributes import RunAttribute, RunAttributes
from metrana.store.records.run_points import RunPoints
from metrana.store.records.step_points import StepPoints
from metrana.store.runs.rewinding import rewind
from metrana.store.runs.rows import RunRow, select_run
from metrana.store.tables import runs


class RunImport:
    """Writes to a run at once, inside one transaction that the caller owns. Call `finish` before committing.

    Names and the range of positions are the caller's to check. Steps that go back raise `MetranaValidationError`.
    """

    def __init__(self, connection: sa.Connection, run: RunRow) -> None:
        self._connection = connection
        self._context = WriteContext(run.id)
        self._limit = SeriesLimit()
        self._limit.digests.update(series_digests(connection, run.id))
        next_generation(connection, run.id)

    def write(self, batch: Batch) -> None:
        """The batch's arrays must not change afterwards. A non-episodic series has `NO_EPISODE` for every episode."""
        run_points, steps = batch.get(RunPoints), batch.get(StepPoints)
        for identities in (run_points.series if run_points else (), *(group[0] for group in batch.stream_groups())):
            for identity in identities:
                self._limit.admit(identity)
        if steps and (index := first_out_of_order(points := steps.named.points)) is not None:
            identity, environment = steps.named.name_of(points.stream[index])
            raise MetranaValidationError(
                f"{identity.key!r} in environment {environment!r} goes back in (episode, env_step) or in rl_step, at "
                f"episode {points.episode[index]}, env_step {points.env_step[index]}"
            )
        write_records(self._connection, self._context, batch)

    def write_env_attributes(self, versions: Iterable[tuple[str, str, int, int | None, StoredAttribute]]) -> None:
        """Each is (environment, path, episode, rl_step, value). Within an episode the later one wins."""
        now = now_micros()
        self.write(Batch(EnvironmentAttributes.of_rows((*version, now) for version in versions)))

    def write_run_attributes(self, values: Mapping[str, StoredAttribute]) -> None:
        """Tags are the string set `sys/tags`."""
        now = now_micros()
        self.write(Batch(RunAttributes(RunAttribute(path, None, value, now) for path, value in values.items())))

    def rewind(self, rl_step: int) -> None:
        """Move what lies after this RL step to a sibling run."""
        self.finish()
        run = select_run(self._connection, runs.c.id == self._context.run_id)
        assert run is not None
        rewind(self._connection, run, rl_step)
        self._context = WriteContext(run.id)

    def finish(self) -> None:
        """Merge the last small segments."""
        finish_writing(self._connection, self._context)
