"""How records name their series and environments. A batch holds no ids, so it means the same in any store."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from metrana.model.series import SeriesIdentity
from metrana.store.records.columns import Ints, Points, grouped, stretch_starts

# A stream is one series in one environment. Its code is a number for each of the two, in one integer.
SERIES_SHIFT = 34
ENVIRONMENT_MASK = 2**SERIES_SHIFT - 1

StreamGroup = tuple[tuple[SeriesIdentity, ...], tuple[str, ...]]  # each of these series in each of these environments
StreamSet = Mapping[SeriesIdentity, Collection[str]]


def identity_to_json(identity: SeriesIdentity) -> list[Any]:
    return [identity.metric, identity.scale.value, dict(identity.labels)]


def identity_from_json(fields: list[Any]) -> SeriesIdentity:
    return SeriesIdentity.of(*fields)


class Names:
    """What the numbers in one writer's buffer entries stand for. The lists only grow."""

    def __init__(self) -> None:
        self.tracks: list[tuple[SeriesIdentity, ...]] = []  # a track is some series that share their positions
        self.environments: list[str] = []
        self.run_series: list[SeriesIdentity] = []


def pick(items: Sequence[Any], indexes: Ints) -> tuple[Any, ...]:
    return tuple(map(items.__getitem__, indexes.tolist()))


class NamedPoints(NamedTuple):
    """`points.environment` holds codes made of indexes into the two lists."""

    series: Sequence[SeriesIdentity]
    environments: Sequence[str]
    points: Points

    def compacted(self) -> "NamedPoints":
        """The same, sorted by stream and without the names that no point uses."""
        points = grouped(self.points)
        first = stretch_starts(points.environment)
        codes = points.environment[first]
        series, series_index = np.unique(codes >> SERIES_SHIFT, return_inverse=True)
        environments, environment_index = np.unique(codes & ENVIRONMENT_MASK, return_inverse=True)
        codes = np.repeat(series_index << SERIES_SHIFT | environment_index, np.diff(first, append=len(points.value)))
        return NamedPoints(
            pick(self.series, series), pick(self.environments, environments), points._replace(environment=codes)
        )

    def take(self, selection: Any) -> "NamedPoints":
        return self._replace(points=self.points.take(selection)).compacted()

    def name_of(self, code: int) -> tuple[SeriesIdentity, str]:
        return self.series[code >> SERIES_SHIFT], self.environments[code & ENVIRONMENT_MASK]

    def stream_groups(self) -> list[StreamGroup]:
        codes = np.sort(self.points.environment[stretch_starts(self.points.environment)])
        return [
            ((self.series[part[0] >> SERIES_SHIFT],), pick(self.environments, part & ENVIRONMENT_MASK))
            for part in np.split(codes, stretch_starts(codes >> SERIES_SHIFT))[1:]
        ]

    def encode(self) -> tuple[Any, list[Any]]:
        return [list(map(identity_to_json, self.series)), self.environments], list(self.points)

    @classmethod
    def decode(cls, fields: Any, arrays: Sequence[Any]) -> "NamedPoints":
        return cls(tuple(map(identity_from_json, fields[0])), tuple(fields[1]), Points(*arrays))
