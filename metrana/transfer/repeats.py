"""Several values of a run-level series at one step, as when several episodes end there.

A run-level series holds one value a step, the last. So that none is lost, every value also becomes an episode.
"""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np

from metrana.model.series import Scale
from metrana.transfer.chunks import ABSENT, Chunk, Codebook, join, split_by, starts_of_groups
from metrana.transfer.files.delimited import normal_name
from metrana.transfer.problems import Place
from metrana.transfer.sorting import STREAM_ORDER, in_order
from metrana.transfer.target import Target

# CleanRL logs these at the end of every episode. The suffix is a player's.
CLEANRL_TAG = re.compile(r"(?:charts[/_])?episodic_(return|length)(?:-(.+))?")
TABLE_ENVIRONMENT = "by-step"
_EPISODE_METRICS = {"return": "episode_reward", "length": "episode_length"}
_EPISODE_RESULT = re.compile(r"episod|(?<![a-z])(?:ep|r|ret|returns?|rew|rewards?|score|success)(?![a-z])")
_AVERAGE = re.compile(r"mean|avg|average")
_TELLS_LOGS_APART = re.compile(r"(?:.*_)?(?:seed|trial|run|rep|repeat|fold|rank|agent|player|algo)(?:_id|_index)?")


class EpisodeCopies:
    """The run-level series of one run whose values are also stored as episodes."""

    def __init__(self, codebook: Codebook) -> None:
        self._codebook = codebook
        self.streams: dict[int, tuple[int, int]] = {}  # by a run-level series: the series and environment of its copy

    def add(self, code: int, place: Place, environment: str | None = None) -> None:
        """By default it gets its own environment, since nothing says which values of two series belong together."""
        codebook, (series, run) = self._codebook, self._codebook.series.keys[code]
        metric, labels = series.metric, series.labels
        if tag := CLEANRL_TAG.fullmatch(metric):
            metric, environment = _EPISODE_METRICS[tag[1]], "default"
            labels = tuple(sorted((*labels, ("agent", tag[2])))) if tag[2] else labels
        copy = codebook.series_code(place, None, metric, Scale.EPISODE, labels, run)
        self.streams[code] = copy, codebook.environment_code(place, None, environment or metric)
        codebook.repeating.add(code)

    def warn(self, codes: Iterable[int], place: Place) -> None:
        """Say where the values of these series are. CleanRL's are known to be episodes."""
        metrics = sorted(self._codebook.series.keys[code].identity.metric for code in codes)
        if metrics := [metric for metric in metrics if not CLEANRL_TAG.fullmatch(metric)]:
            names = ", ".join(map(repr, metrics[:3])) + f" and {len(metrics) - 3} more" * (len(metrics) > 3)
            where = "every value is kept as an episode, in an environment named after the series"
            place.warn(f"steps repeat or go back in {names}. The curve has the last value of each step, and {where}")

    def added_to(self, chunk: Chunk, target: Target, next_episodes: dict[tuple[int, int], int]) -> Chunk:
        """`chunk`, which is about to be written, and its episodes. Both are in STREAM_ORDER."""
        copied, parts = chunk[np.isin(chunk["series"], list(self.streams))], [chunk]
        for code, points in split_by(copied, copied["series"]):
            if (stream := self.streams[code]) not in next_episodes:
                target.writer.finish()
                next_episodes[stream] = int(target.stored(self._codebook, *stream)["episode"].max(initial=-1)) + 1
                if not next_episodes[stream]:  # what came before the first repeat has no copy yet
                    points = join([target.stored(self._codebook, code, ABSENT), points])
            (points["series"], points["environment"]), points["step"] = stream, ABSENT
            points["episode"] = next_episodes[stream] + np.arange(len(points))
            next_episodes[stream] += len(points)
            parts.append(points)
        return in_order(join(parts), STREAM_ORDER) if len(copied) else chunk


class RepeatedSteps:
    """Watches the run-level points of a table, in the file's order, for steps that come more than once."""

    def __init__(self) -> None:
        self.goes_back = False
        self.repeated: set[int] = set()  # the series that have a step twice in a row
        self.differing: set[int] = set()  # those of them in which the two values differ
        self._counts: Counter[int] = Counter()
        self._latest = join([])  # of each series

    def see(self, chunk: Chunk) -> None:
        if not len(chunk):
            return
        self._counts.update(dict(enumerate(np.bincount(chunk["series"]).tolist())))
        points = in_order(join([self._latest, chunk]), ["series"])
        series, steps, starts = points["series"], points["step"], starts_of_groups(points["series"])
        self.goes_back |= bool((~starts[1:] & (steps[1:] < steps[:-1])).any())
        again = ~starts_of_groups(series, steps)
        self.repeated.update(series[again].tolist())
        self.differing.update(series[again & starts_of_groups(points["value"].view(np.int64))].tolist())
        self._latest = points[np.roll(starts, -1)]

    def are_episodes(self, codebook: Codebook) -> bool:
        """Whether each row is plainly an episode. If steps go back, the table may as well hold several logs."""
        names = [normal_name(codebook.series.keys[code].identity.metric) for code in self.differing]
        return (
            not self.goes_back
            and any(_EPISODE_RESULT.search(name) and not _AVERAGE.search(name) for name in names)
            and not any(map(_TELLS_LOGS_APART.fullmatch, names))
        )

    def are_equally_long(self, codes: Iterable[int], codebook: Codebook) -> bool:
        """Within each run. Only then are the nth values of two series those of one episode."""
        lengths = {(codebook.series.keys[code].run, self._counts[code]) for code in codes}
        return len(lengths) == len(dict(lengths))
