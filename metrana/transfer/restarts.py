"""Logs in which training starts again, from scratch or from a checkpoint, and nothing marks the place."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from metrana.model.series import Scale
from metrana.transfer.chunks import ABSENT, Chunk, Codebook, RunSeries
from metrana.transfer.repeats import EpisodeCopies
from metrana.transfer.sorting import Sorter
from metrana.transfer.target import Target, series_of

# With more restarts than this in one file, its steps count something that starts over by itself, such as the steps of
# an episode. A higher limit would turn such a file into that many runs.
_MOST_RESTARTS = 50
# A series must have advanced this often before a step back is a restart, and not just disorder.
_FEWEST_ADVANCES = 2


@dataclass
class Progress:
    """How one series went during one attempt."""

    first_index: int  # among the file's points
    first_step: int
    highest_step: int
    last_value: float
    last_time: int
    first_stride: int = 0
    advances: int = 0
    repeats: bool = False  # whether a value would replace another


@dataclass
class Attempt:
    """The points that a job logged between two starts. They are consecutive in one file."""

    start: int  # the index of its first point in the file
    start_time: int = 0
    purge_step: int | None = None  # the step from which the job itself said that it starts
    series: dict[int, Progress] = field(default_factory=dict)

    def shared_with(self, earlier: "Attempt") -> list[tuple[Progress, Progress]]:
        """For each curve that both have: how it went in the earlier attempt, and in this one."""
        pairs = ((before, self.series.get(code)) for code, before in earlier.series.items() if before.advances)
        return [(before, now) for before, now in pairs if now is not None]

    def overlaps(self, earlier: "Attempt") -> list[Progress]:
        """The earlier attempt's curves over which this one goes again."""
        return [before for before, now in self.shared_with(earlier) if now.first_step <= before.highest_step]


def find_attempts(chunks: Iterable[Chunk], purges: Mapping[int, int]) -> list[Attempt]:
    """A file's attempts. `chunks` can be read twice; `purges` are the marked starts, as steps by a point's index."""
    attempts = _attempts(chunks, purges, at_steps_back=True)
    unmarked = [(earlier, later) for earlier, later in pairwise(attempts) if later.purge_step is None]
    if len(unmarked) <= _MOST_RESTARTS and all(2 * len(b.overlaps(a)) > len(b.shared_with(a)) for a, b in unmarked):
        return attempts
    return _attempts(chunks, purges, at_steps_back=False)


def _attempts(chunks: Iterable[Chunk], purges: Mapping[int, int], *, at_steps_back: bool) -> list[Attempt]:
    attempts, index = list[Attempt](), -1
    points = (point for chunk in chunks for point in chunk[["series", "step", "value", "timestamp"]].tolist())
    for index, (code, step, value, time) in enumerate(points):
        series = attempts[-1].series.get(code) if attempts else None
        restarts = series and series.advances >= _FEWEST_ADVANCES and _is_far_back(step, series.highest_step)
        if not attempts or index in purges or (restarts and at_steps_back):
            attempts.append(Attempt(index, time, purges.get(index)))
            series = None
        if series is None:
            attempts[-1].series[code] = Progress(index, step, step, value, time)
            continue
        if step > series.highest_step:
            series.first_stride = series.first_stride or step - series.first_step
            series.highest_step, series.advances = step, series.advances + 1
        elif step < series.highest_step or value != series.last_value:
            series.repeats = True
        series.last_value, series.last_time = value, time
    return attempts + ([Attempt(index + 1, purge_step=purges[index + 1])] if index + 1 in purges else [])


def _is_far_back(step: int, highest_step: int) -> bool:
    """Writers that share a counter get slightly out of order, which is no restart."""
    return 2 * step <= highest_step


def split_at_restarts(chunk: Chunk) -> list[Chunk]:
    """The trainings in a table whose rows share one count of steps. Rows that are merely out of order stay together."""
    dated = np.flatnonzero(chunk["step"] != ABSENT)
    steps = chunk["step"][dated]
    falls = np.flatnonzero(steps[1:] < steps[:-1])
    has_advanced = all(len(np.unique(part)) > _FEWEST_ADVANCES for part in np.split(steps, falls + 1)[:-1])
    if len(falls) <= _MOST_RESTARTS and has_advanced and all(map(_is_far_back, steps[falls + 1], steps[falls])):
        return np.split(chunk, dated[falls] + 1)
    return [chunk]


def set_aside(target: Target, codebook: Codebook, attempt: Attempt, new: Collection[int], copies: EpisodeCopies) -> int:
    """Move what an attempt supersedes to a sibling run, and give the number of points that moved.

    `new` are those of its series of which the run has none of its points yet. Series can count different things, such
    as epochs and frames, so each is cut at a step of its own.
    """
    if not (cuts := _first_superseded_steps(target, codebook, attempt, new)):
        return 0
    rl_step, kept = min(cuts.values()) - 1, Sorter()
    for code in _run_level_series(target, codebook):
        for stream in [(code, ABSENT), *filter(None, [copies.streams.get(code)])]:
            points = target.stored(codebook, *stream)
            kept.add(points[(points["rl_step"] > rl_step) & (points["rl_step"] < cuts.get(code, np.inf))])
    return target.rewind(rl_step, kept, codebook)


def _first_superseded_steps(
    target: Target, codebook: Codebook, attempt: Attempt, new: Collection[int]
) -> dict[int, int]:
    if not any(len(target.stored(codebook, code, ABSENT, attempt.series[code].first_step)) for code in new):
        return {}
    cuts, curves, from_start = dict[int, int](), 0, 0
    firsts: list[tuple[int, int, bool]] = []  # of each curve's superseded points: time, step, and if it starts afresh
    for code in new:
        points, now = target.stored(codebook, code, ABSENT), attempt.series[code]
        # A single point is a setting that every start logs again, not a curve.
        curves += len(points) > 1
        if len(points) > 1 and len(superseded := points[points["step"] >= now.first_step]):
            cuts[code] = now.first_step
            # A job that logs every n steps from scratch logs first at step n or sooner.
            is_first_log = points["step"][0] > 0 and now.first_step <= now.first_stride
            from_start += (is_afresh := len(superseded) == len(points) or bool(is_first_log))
            firsts.append((int(superseded["timestamp"].min()), int(superseded["step"].min()), is_afresh))
    if 2 * len(cuts) <= curves:
        return cuts
    # The whole job has gone back, so whatever else it logged after that moment is superseded too.
    # A curve that is logged seldom shows that moment late, and one with a count of its own may show it too early.
    usual, is_from_scratch = sorted(firsts)[len(firsts) // 2], 2 * from_start > curves
    moment, step, _ = min([usual, *(one for one in firsts if not (one[2] or _is_far_back(one[1], usual[1])))])
    for code in _run_level_series(target, codebook):
        points = target.stored(codebook, code, ABSENT)
        is_current = code not in new if code in attempt.series else (points["timestamp"] > attempt.start_time).any()
        later = points["step"][
            (points["timestamp"] > moment) | ((points["timestamp"] == moment) & (points["step"] == step))
        ]
        if not is_current and (len(later) or (is_from_scratch and code in new)):
            first = 0 if is_from_scratch else int(later.min())
            cuts[code] = min(first, cuts.get(code, first))
    return cuts


def _run_level_series(target: Target, codebook: Codebook) -> list[int]:
    stored = sorted(series_of(target.connection, target.run.id))
    return [codebook.series.of(RunSeries(series)) for series in stored if series.scale is Scale.ML_STEP]
