"""Reading an episode's traces, text and video."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.model.errors import Advice, QueryValueError
from metrana.model.series import Scale, SeriesIdentity
from metrana.store import tables
from metrana.store.databases.bulk import in_batches
from metrana.store.traces.trace_packing import Field, unpack

MAX_FETCHED_BYTES = 4_000_000_000  # of one episode's traces, once decompressed

_PARTS_AT_A_TIME = 8  # fetched together: more would save round trips, and hold more memory


class EpisodeKey(NamedTuple):
    environment_id: int
    episode: int
    evaluation: bool

    def picks(self, table: sa.Table) -> sa.ColumnElement[bool]:
        c = table.c
        of_episode = (c.environment_id == self.environment_id) & (c.episode == self.episode)
        return of_episode & (c.evaluation == int(self.evaluation))


def kinds_with_content(connection: sa.Connection, environment_id: int, episode: int) -> set[bool]:
    """Whether training (False) or evaluation (True) has a trace, a text or a video there."""
    kinds = [
        sa.select(table.c.evaluation).filter_by(environment_id=environment_id, episode=episode)
        for table in (tables.traces, tables.texts, tables.videos)
    ]
    return {bool(kind) for kind in connection.scalars(sa.union(*kinds))}


def run_has_traces(connection: sa.Connection, run_id: int, evaluation: bool) -> bool:
    """Whether any episode of the run's training, or of its evaluation, has stored traces."""
    if connection.scalar(sa.select(tables.trace_sizes.c.bytes).filter_by(run_id=run_id)) is None:
        return False  # without a search through its environments
    c, environments = tables.traces.c, tables.environments.c
    of_run = environments.run_id == run_id, c.environment_id == environments.id, c.evaluation == int(evaluation)
    return connection.scalar(sa.select(c.episode).where(*of_run).limit(1)) is not None


@dataclass
class StoredTraces:
    """`fields`, `env_steps` and `cut` cover every trace; `arrays` and `final` only those that were asked for."""

    fields: dict[str, Field] = field(default_factory=dict)
    env_steps: dict[str, np.ndarray] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    final: dict[str, np.ndarray] = field(default_factory=dict)
    reset_state: str | None = None
    cut: set[str] = field(default_factory=set)  # those that lost steps for lack of memory


def read_traces(
    connection: sa.Connection,
    key: EpisodeKey,
    wanted: Callable[[str], bool],
    between: tuple[int, int],
    most_bytes: int,
) -> StoredTraces:
    """The traces at the env steps `between` two, both included."""
    c, stored, size = tables.traces.c, StoredTraces(), 0
    steps: dict[str, list[np.ndarray]] = defaultdict(list)
    pieces: dict[str, list[np.ndarray]] = defaultdict(list)
    parts = sa.select(c.data).where(key.picks(tables.traces), c.env_step <= between[1]).order_by(c.env_step, c.names)
    for (data,) in (row for rows in in_batches(connection, parts, _PARTS_AT_A_TIME) for row in rows):
        sections, reset_state, cut = unpack(data)
        stored.cut.update(cut)
        stored.reset_state = stored.reset_state or reset_state
        for layout, all_rows, is_final in sections:
            rows = all_rows[slice(*np.searchsorted(all_rows["env_step"], [between[0], between[1] + 1]))]
            row_steps = rows["env_step"].copy()
            size += row_steps.nbytes
            for trace, values in layout.columns(rows) if len(rows) else ():
                size += values.nbytes if wanted(trace.name) else 0
                if size > most_bytes:
                    raise QueryValueError(
                        f"the episode's traces take more than the limit of {most_bytes:,} bytes:",
                        advice=Advice("name fewer with traces=[...].", portal="ask for fewer steps."),
                    )
                if not is_final:
                    stored.fields.setdefault(trace.name, trace)
                    steps[trace.name].append(row_steps)
                if wanted(trace.name) and is_final:
                    stored.final[trace.name] = np.array(values[0], dtype=values.dtype)
                elif wanted(trace.name):
                    pieces[trace.name].append(values.copy())
    # Traces that were logged together share their steps, which are put in order once.
    ordered: dict[tuple[int, ...], tuple[np.ndarray, slice | np.ndarray]] = {}
    for name, step_pieces in steps.items():
        if (same := tuple(map(id, step_pieces))) not in ordered:
            ordered[same] = _in_order(np.concatenate(step_pieces))
        stored.env_steps[name], order = ordered[same]
        if name in pieces:
            stored.arrays[name] = _joined(pieces.pop(name))[order]
    return stored


def _in_order(steps: np.ndarray) -> tuple[np.ndarray, slice | np.ndarray]:
    """The distinct steps and their places. Parts interleave if the set of traces changed within an episode."""
    return (steps, slice(None)) if (steps[1:] > steps[:-1]).all() else np.unique(steps, return_index=True)


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    """A trace whose shape or type changed within the episode becomes an array of its steps' arrays."""
    if len({(piece.dtype, piece.shape[1:]) for piece in pieces}) == 1:
        return np.concatenate(pieces, dtype=pieces[0].dtype)
    return np.fromiter((step for piece in pieces for step in piece), dtype=object)


def name_of(metric: str, labels_json: str) -> str:
    return SeriesIdentity.from_row(metric, Scale.ENVIRONMENT_STEP, labels_json).key


def _step(env_step: int) -> int | None:
    return None if env_step == tables.WHOLE_EPISODE else env_step


def read_texts(connection: sa.Connection, key: EpisodeKey) -> list[tuple[str, int | None, str]]:
    """Each text with its name and its step, if it has one, in that order."""
    c = tables.texts.c
    statement = sa.select(c.metric, c.labels, c.env_step, c.text).where(key.picks(tables.texts))
    rows = connection.execute(statement.order_by(c.metric, c.labels, c.env_step))
    return [(name_of(metric, labels), _step(env_step), text) for metric, labels, env_step, text in rows]


class StoredVideo(NamedTuple):
    name: str
    env_step: int | None
    container: str
    fps: float
    frames: int
    size: int
    rows: sa.ColumnElement[bool]

    def read(self, connection: sa.Connection, start: int = 0, end: int | None = None) -> bytes:
        """Its bytes from `start` up to `end`, which is left out."""
        c, end = tables.videos.c, self.size if end is None else end
        wanted = c.byte_offset.between(start - tables.VIDEO_CHUNK_BYTES + 1, end - 1)
        chunks = connection.execute(sa.select(c.byte_offset, c.data).where(self.rows, wanted).order_by(c.byte_offset))
        return b"".join(data[max(start - offset, 0) : end - offset] for offset, data in chunks)


def list_videos(connection: sa.Connection, key: EpisodeKey) -> Iterator[StoredVideo]:
    c, of_episode = tables.videos.c, key.picks(tables.videos)
    columns = [c.name, c.metric, c.labels, c.env_step, c.container, c.fps, c.frames, c.size]
    firsts = sa.select(*columns).where(of_episode, c.byte_offset == 0).order_by(c.metric, c.labels, c.env_step)
    for digest, metric, labels, env_step, *details in connection.execute(firsts).all():
        rows = of_episode & (c.name == digest) & (c.env_step == env_step)
        yield StoredVideo._make([name_of(metric, labels), _step(env_step), *details, rows])
