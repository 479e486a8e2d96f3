"""The summaries of a run's observations and actions, lined up with its episodes."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import sqlalchemy as sa

from metrana.diagnose.run_data import Example, NonFinite, Summaries
from metrana.explain.measuring import Measurer
from metrana.explain.stats.population import Floats, Ints
from metrana.model.series import EVALUATION_LABEL, Scale, SeriesIdentity
from metrana.read.scope import Scope, StoredRun
from metrana.store.public_tables import environments
from metrana.store.summaries import reading
from metrana.store.summaries.reading import StoredLayout

# Episodes times components. Beyond this every second episode is read, or every third and so on, to bound the memory.
_MOST_CELLS, _FEWEST_EPISODES = 500_000, 1000
_MOST_AGENTS = 16  # whose summaries are read; each has columns of its own
_NON_FINITE_READ = 20  # episodes


def layouts_of(scope: Scope, run: StoredRun) -> list[StoredLayout]:
    """Those of training, or of evaluation if the scope is."""
    stored = reading.read_layouts(scope.connection, [run.id])
    wanted = [one for one in stored if ((EVALUATION_LABEL, "true") in one.layout.labels) == scope.evaluation]
    agents = list(dict.fromkeys(one.layout.labels for one in wanted))[:_MOST_AGENTS]
    return [one for one in wanted if one.layout.labels in agents]


def read(scope: Scope, layouts: Sequence[StoredLayout], measurer: Measurer, trace: str) -> Summaries | None:
    """Those of `trace` and of its parts, such as `observation/position`."""
    layouts = [one for one in layouts if one.layout.name.partition("/")[0] == trace]
    if not layouts:
        return None
    sample, widths = measurer.sample, [len(one.layout.components) for one in layouts]
    stride = math.ceil(len(sample.values) / max(_MOST_CELLS // sum(widths), _FEWEST_EPISODES))
    # By the episode's number, so that the sample has every environment and every agent.
    rows = np.flatnonzero((sample.episode + sample.keys) % max(stride, 1) == 0)
    parts = [_of_layout(scope, one, measurer, rows) for one in layouts]
    is_present = np.any([present for _, present in parts], axis=0)
    if not is_present.any():
        return None

    def columns(statistic: str) -> Floats:
        blank = (np.full((is_present.sum(), width), np.nan, np.float32) for width in widths)
        return np.hstack(
            [
                one[statistic][is_present] if statistic in one else none
                for (one, _), none in zip(parts, blank, strict=True)
            ]
        )

    components = [
        SeriesIdentity.of(name, Scale.EPISODE, dict(one.layout.labels))
        for one in layouts
        for name in one.layout.components
    ]
    summaries = Summaries(components, rows[is_present], columns("min"), columns("max"), columns("mean"), stride > 1)
    if not any(one.layout.bounds for one in layouts):
        return summaries
    ends = [
        one.layout.bounds or ([-np.inf] * width, [np.inf] * width) for one, width in zip(layouts, widths, strict=True)
    ]
    low, high = (np.concatenate(side) for side in zip(*ends, strict=True))
    return summaries._replace(bounds=(low, high), at_bound=columns("at_bound"))


def _of_layout(scope: Scope, stored: StoredLayout, measurer: Measurer, rows: Ints) -> tuple[dict[str, Floats], Ints]:
    sample, labels = measurer.sample, dict(stored.layout.labels)
    is_own = np.array([labels.items() <= one.labels.items() or not one.labels for one in measurer.source.streams])
    # No episode has the number -1, so the rows of other agents stay empty.
    numbers = np.where(is_own[sample.stream[rows]], sample.episode[rows], -1)
    return reading.read_summaries(scope.connection, stored, sample.keys[rows], numbers)


def non_finite(scope: Scope, layouts: Sequence[StoredLayout]) -> Iterator[NonFinite]:
    for stored in layouts:
        for one in reading.read_non_finite(scope.connection, stored, _NON_FINITE_READ):
            (environment,) = scope.values(sa.select(environments.c.name).where(environments.c.id == one.environment_id))
            for name, value in one.components.items():
                key = SeriesIdentity.of(name, Scale.EPISODE, dict(stored.layout.labels)).key
                yield NonFinite(key, one.rl_step, math.isnan(value), Example(environment, one.episode))
