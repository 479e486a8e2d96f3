"""How records name their series and environments. A batch holds no ids, so it means the same in any store."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from metrana.model.arrays import Flags, Ints, group_sizes, group_starts
from metrana.model.series import SeriesIdentity
from metrana.store.points import ENVIRONMENT_MASK, SERIES_SHIFT, Points, grouped

StreamGroup = tuple[tuple[SeriesIdentity, ...], tuple[str, ...]]  # each of these series in each of these environments
StreamSet = Mapping[SeriesIdentity, Collection[str]]


def identity_to_json(identity: SeriesIdentity) -> list[Any]:
    return [identity.metric, identity.scale.value, dict(identity.labels)]


def identity_from_json(fields: list[Any]) -> SeriesIdentity:
    return SeriesIdentity.of(*fields)


class Names:
    """What the numbers in one writer's buffer entries stand for. An idle environment's number may be used again."""

    def __init__(self) -> None:
        self.series: list[SeriesIdentity] = []  # a series group's are adjacent, so some recur after a split
        self.environments: list[str] = []
        self.run_series: list[SeriesIdentity] = []


def pick(items: Sequence[Any], indexes: Ints) -> tuple[Any, ...]:
    return tuple(map(items.__getitem__, indexes.tolist()))


class NamedPoints(NamedTuple):
    """`points.stream` holds codes made of indexes into the two lists.

    Where the values are `[N, S]`, a code gives the first of S consecutive series.
    """

    series: Sequence[SeriesIdentity]
    environments: Sequence[str]
    points: Points

    def compacted(self) -> "NamedPoints":
        """The same, sorted by stream and without the names that no point uses."""
        points = grouped(self.points)
        first = group_starts(points.stream)
        codes = points.stream[first]
        series, series_index = np.unique(codes >> SERIES_SHIFT, return_inverse=True)
        environments, environment_index = np.unique(codes & ENVIRONMENT_MASK, return_inverse=True)
        series = (series[:, None] + np.arange(points.width)).ravel()
        compact = series_index * points.width << SERIES_SHIFT | environment_index
        if not np.array_equal(compact, codes):
            points = points._replace(stream=np.repeat(compact, group_sizes(first, len(points.value))))
        return NamedPoints(pick(self.series, series), pick(self.environments, environments), points)

    def narrowed(self) -> "NamedPoints":
        """The same points with one value each."""
        codes, *positions, values = self.points
        width = self.points.width
        codes = (codes + (np.arange(width)[:, None] << SERIES_SHIFT)).ravel()
        return self._replace(points=Points._make([codes, *(np.tile(p, width) for p in positions), values.T.ravel()]))

    def take(self, selection: slice | Ints | Flags) -> "NamedPoints":
        return self._replace(points=self.points.take(selection)).compacted()

    def name_of(self, code: int) -> tuple[SeriesIdentity, str]:
        return self.series[code >> SERIES_SHIFT], self.environments[code & ENVIRONMENT_MASK]

    def stream_groups(self) -> list[StreamGroup]:
        codes = np.sort(self.points.stream[group_starts(self.points.stream)])
        groups = []
        for part in np.split(codes, group_starts(codes >> SERIES_SHIFT))[1:]:
            lead, whole = part[0] >> SERIES_SHIFT, len(part) == len(self.environments)
            environments = tuple(self.environments) if whole else pick(self.environments, part & ENVIRONMENT_MASK)
            groups.append((tuple(self.series[lead : lead + self.points.width]), environments))
        return groups

    def encode(self) -> tuple[Any, list[Any]]:
        return [list(map(identity_to_json, self.series)), self.environments], list(self.points)

    @classmethod
    def decode(cls, fields: Any, arrays: Sequence[Any]) -> "NamedPoints":
        if len({len(array) for array in arrays}) != 1 or arrays[0].ndim != 1:
            raise ValueError("the columns differ in length")
        return cls(tuple(map(identity_from_json, fields[0])), tuple(fields[1]), Points(*arrays))
