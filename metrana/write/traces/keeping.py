"""Following episodes from their first traced step until their traces are stored or let go.

An ended episode that holds a place in its cohort (see `choosing.py`) is stored at once, as a *candidate*, so that it
survives a kill and takes no memory. If a later episode takes its place, it is removed from the store again. An episode
that may explain a non-finite value is *evidence*, and is kept whatever its rank.
"""

import itertools
import logging
import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from metrana.model.keep import Keep
from metrana.store.records.kind import ENTRY_WEIGHT, Entry
from metrana.store.records.trace_parts import BytesSent, ReplacedEpisode, ReplacedTraces, Submission
from metrana.store.traces.trace_packing import Layout
from metrana.write.calls.state import Calls
from metrana.write.traces.choosing import Chooser, EpisodeId, Moment, NonFiniteCause, Outbreaks
from metrana.write.traces.open_episodes import OpenEpisode
from metrana.write.traces.spilling import SpillFile

_log = logging.getLogger("metrana")

_CHUNK_OVERHEAD = 1.125  # chunks take up to about this much more memory than they hold
_AFTER_CUTTING = 0.9  # of the limit: nearer to it, nearly every call would cut again
_UNSPILLED_BYTES = 16_000_000  # of running episodes. Up to this, a run needs no temporary file.
_KEEP_ALL_BYTES = 128_000_000  # held when nothing is left out. More would give longer parts, which compress better.
# A NaN may be logged for an episode after its end. So those of the latest block wait, and this much of earlier ones.
_RECENT_BYTES = 2_000_000
_EPISODE_BYTES = 600  # of the Python objects of one episode
_WORST_OPEN = 3  # running episodes that are kept when an outbreak begins, as many as the ended ones of a cohort
# Places for the episodes that are running at the close. After a crash they matter most, so they get more than a share.
_LEAST_UNFINISHED = 16
_MOST_UNFINISHED_NON_FINITE = 100
# Non-finite values wait for their episode's traces. These two bound the memory of those whose episode never has any.
_MOST_WAITING_ENVIRONMENTS = 16_384
_MOST_WAITING_EACH = 16
_AFTER_EVERY_ROW = 1 << 40  # the order, within an RL step, of what is logged apart from a block


class Onset(NamedTuple):
    """Something that was logged for an episode was NaN or infinite, for the first time in that episode."""

    moment: Moment
    cause: NonFiniteCause
    episode: OpenEpisode


class Outcome(NamedTuple):
    """An episode that has ended at a row of a block. `low` and `high` are as `Chooser.offer` takes them."""

    row: int
    episode: OpenEpisode
    low: float
    high: float


class Keeper:
    """The episodes that are ranked together: those of one `Keep`, in training or in evaluation.

    For each block, call `begin_block`, `append`, `note_onsets`, `keep_the_worst` if that found an outbreak, and then
    `end_block`.

    Attributes:
        running: Each environment's latest episode, until it ends.
        open_bytes: Of the rows of the running episodes.
    """

    def __init__(self, keep: Keep, evaluation: bool, bytes_sent: BytesSent) -> None:
        self.running: dict[str, OpenEpisode] = {}
        self.open_bytes = 0
        self._keep, self._evaluation, self._bytes_sent = keep, evaluation, bytes_sent
        self._keeps_all = keep.share == 1 or math.isinf(keep.all_until_mb)
        self._until = None if self._keeps_all else keep.all_until_mb * 1e6
        self._spill_file = None if self._keeps_all else SpillFile()
        self._chooser = Chooser(0 if self._keeps_all else keep.share)
        self._outbreaks = Outbreaks(Chooser(keep.share).cohort_size)
        self._candidates: dict[EpisodeId, Submission] = {}
        self._recent: OrderedDict[EpisodeId, OpenEpisode] = OrderedDict()
        self._recent_bytes = 0
        self._unfinished: dict[OpenEpisode, Submission] = {}  # the candidates among those whose environment was closed
        self._unfinished_count = 0
        # These three are empty between blocks.
        self._overtaken: dict[EpisodeId, OpenEpisode] = {}  # their environment has gone on to a later episode
        self._ended: dict[EpisodeId, OpenEpisode] = {}
        self._new_evidence: dict[EpisodeId, OpenEpisode] = {}
        self._ranking_checked, self._warned_of_cut = self._keeps_all, False

    def find(self, environment: str, number: int) -> OpenEpisode | None:
        """An episode that is running, or that has steps in the block under way."""
        episode = self.running.get(environment)
        return episode if episode and episode.number == number else self._overtaken.get((environment, number))

    def find_open_or_recent(self, environment: str, number: int) -> OpenEpisode | None:
        return self.find(environment, number) or self._recent.get((environment, number))

    def begin_block(self) -> None:
        self._forget_recent(_RECENT_BYTES)

    def append(self, environment: str, number: int, layout: Layout, rows: memoryview) -> None:
        episode = self.running.get(environment)
        if episode is None or episode.number != number:
            episode = self._overtaken.get((environment, number)) or self._begin(environment, number)
        episode.append(layout, rows, self._spill_file if self.open_bytes > _UNSPILLED_BYTES else None)
        self.open_bytes += len(rows)

    def note_onsets(self, onsets: Iterable[Onset]) -> Moment | None:
        """Keep the episodes in which an outbreak begins, and the next few. Returns when the first outbreak began."""
        began_at = None
        for moment, cause, episode in sorted(onsets, key=lambda onset: onset.moment):
            if cause in episode.causes:
                continue
            episode.causes += (cause,)
            is_origin, was_finite = self._outbreaks.begins(cause, moment), episode.non_finite_since is None
            if was_finite:
                episode.non_finite_since = moment
            if is_origin:
                began_at = began_at or moment
            if (was_finite and self._outbreaks.take_from_reserve()) or is_origin:
                self._keep_as_evidence(episode)
        return began_at

    def keep_the_worst(self, ended_before: Sequence[Outcome], reward_rates: Mapping[EpisodeId, float]) -> None:
        """An outbreak begins, and its cause may lie in the worst episodes before it, whether ended or running.

        Args:
            ended_before: The episodes of the block that had ended by then.
            reward_rates: The reward per step until then of the block's episodes; NaN for those that began later.
        """
        self._rank(ended_before)
        for worst in self._chooser.worst():
            if self._candidates.pop(worst, None) is None and worst in self._ended:
                self._keep_as_evidence(self._ended[worst])
        running = (one for one in (*self.running.values(), *self._overtaken.values()) if not one.is_evidence)
        rates = {episode: reward_rates.get(episode.id, episode.reward_rate()) for episode in running}
        finite = [episode for episode, rate in rates.items() if math.isfinite(rate)]
        for episode in sorted(finite, key=lambda episode: self._rank_of(rates[episode]))[:_WORST_OPEN]:
            self._keep_as_evidence(episode)

    def end_block(self, calls: Calls, outcomes: Sequence[Outcome], bytes_elsewhere: int) -> None:
        """Rank the episodes that ended or were abandoned, and keep the rest within their memory."""
        self._rank(outcomes)
        self._rank([Outcome(0, episode, math.nan, math.nan) for episode in self._overtaken.values()])
        self.send(calls)
        limit = self._keep.open_mb * 1e6 / _CHUNK_OVERHEAD
        limit = max(limit - bytes_elsewhere, limit / 2)  # the other keepers shrink in their next block
        self._forget_recent(limit - self.open_bytes)
        if self._keeps_all:
            self._send_the_longest(calls, min(limit, _KEEP_ALL_BYTES))
        elif self.open_bytes > limit:
            self._cut_the_longest(limit)

    def send(self, calls: Calls) -> None:
        """Bring the store up to date with the choice. One call goes in one batch, so a place is never left empty."""
        entries = [self._submit(episode, chosen=True).entry() for episode in self._new_evidence.values()]
        if self._ended or self._candidates:
            entries += self._settle_places(calls)
        self._new_evidence = {}
        if entries:
            calls.add(entries)

    def end_running(self, calls: Calls, env_ids: Iterable[str]) -> None:
        """These environments are closed, so their episodes are judged as they stand, among all that never ended."""
        closed = [episode for name in env_ids if (episode := self.running.pop(name, None))]
        self.open_bytes -= sum(episode.size for episode in closed)
        self._unfinished_count += len(closed)
        places = max(math.ceil(self._keep.share * self._unfinished_count), _LEAST_UNFINISHED) if self._keep.share else 0
        chosen = self._choose_unfinished([*self._unfinished, *closed], places)
        entries: list[Entry] = []
        for former in [episode for episode in self._unfinished if episode not in chosen]:
            entries += self._withdraw(calls, former.id, self._unfinished.pop(former))
        for episode in closed:
            if (is_chosen := episode.is_evidence or episode in chosen) or self._has_room():
                entries.append((submission := self._submit(episode, chosen=is_chosen)).entry())
                if is_chosen and not episode.is_evidence:
                    self._unfinished[episode] = submission
        if entries:
            calls.add(entries)

    def end(self, calls: Calls) -> None:
        self._chooser.close_cohort()
        self.send(calls)
        self.end_running(calls, list(self.running))
        self._forget_recent(0)

    def check_ranking(self, results: set[str]) -> None:
        """`results` are the names that some ended episodes have, with the two that every episode has."""
        if not self._ranking_checked and len(results) > 2:
            self._ranking_checked = True
            if self._keep.rank_by not in results:
                _log.warning(
                    "keep ranks episodes by %r, which the first to end do not have. They have: %s.",
                    self._keep.rank_by,
                    ", ".join(sorted(results)),
                )

    def _begin(self, environment: str, number: int) -> OpenEpisode:
        episode = OpenEpisode(environment, number)
        older, newer = self.running.get(environment), episode
        if older is not None and older.number > number:  # another agent has got further in this block
            older, newer = episode, older
        if older is not None:
            self._overtaken[older.id] = older
        self.running[environment] = newer
        return episode

    def _choose_unfinished(self, episodes: list[OpenEpisode], places: int) -> set[OpenEpisode]:
        """The first to have been non-finite, and then the worst."""
        if not places:
            return set()
        since = {episode: episode.non_finite_since for episode in episodes if episode.non_finite_since}
        non_finite = sorted(since, key=since.__getitem__)[: max(places, _MOST_UNFINISHED_NON_FINITE)]
        finite = [episode for episode in episodes if episode not in since]
        finite.sort(key=lambda episode: (not episode.is_evidence, self._rank_of(episode.reward_rate())))
        return {*non_finite, *finite[: max(places - len(non_finite), _WORST_OPEN)]}

    def _rank_of(self, reward_rate: float) -> float:
        """Of a running episode, which has no result yet. Lower is worse."""
        if math.isnan(reward_rate):
            return math.inf
        return -reward_rate if (self._keep.rank_by, self._keep.worst) == ("episode_reward", "highest") else reward_rate

    def _keep_as_evidence(self, episode: OpenEpisode) -> None:
        """It is stored as far as it has got, so that neither a kill nor a cut can lose those steps."""
        if self._keep.share or self._keeps_all:
            episode.is_evidence = True
            if self._candidates.pop(episode.id, None) is None:
                self._new_evidence[episode.id] = episode

    def _rank(self, outcomes: Sequence[Outcome]) -> None:
        for _, episode, low, high in outcomes:
            if self._overtaken.pop(episode.id, None) is None:
                del self.running[episode.id[0]]
            self._ended[episode.id] = episode
            self.open_bytes -= episode.size
            self._outbreaks.count_ended(episode.causes)
            if episode.is_evidence and episode.non_finite_since:
                self._chooser.count_without_ranking()  # so that a few NaNs cost no other episode its place
            elif not self._keeps_all:
                self._chooser.offer(episode.id, low, high, episode.non_finite_since)

    def _settle_places(self, calls: Calls) -> list[Entry]:
        chosen, candidates = set(self._chooser.take_chosen()), set(self._chooser.candidates())
        entries: list[Entry] = []
        for former in [episode for episode in self._candidates if episode not in candidates]:
            submission = self._candidates.pop(former)
            if former not in chosen:
                entries += self._withdraw(calls, former, submission)
        has_room = self._has_room()
        ended, self._ended = self._ended, {}
        for key, episode in ended.items():
            is_chosen = episode.is_evidence or key in chosen or key in candidates
            if is_chosen or has_room:
                submission = self._submit(episode, chosen=is_chosen, may_send_again=not episode.is_evidence)
                entries.append(submission.entry())
                if key in candidates and not episode.is_evidence:
                    self._candidates[key] = submission
            if not self._keeps_all and not episode.is_evidence:
                self._recent[key] = episode
                self._recent_bytes += episode.size + _EPISODE_BYTES
        return entries

    def _has_room(self) -> bool:
        """Whether every episode may still be stored. The store decides, since it also knows of other writers."""
        return self._until is None or self._bytes_sent.total < self._until

    def _withdraw(self, calls: Calls, episode: EpisodeId, submission: Submission) -> list[Entry]:
        replaced = ReplacedEpisode(*episode, int(self._evaluation), calls.highest_rl_step or 0)
        return [] if submission.withdraw() else [(ReplacedTraces, ENTRY_WEIGHT, replaced)]

    def _submit(self, episode: OpenEpisode, *, chosen: bool, may_send_again: bool = False) -> Submission:
        submission = Submission(episode.traces(self._evaluation), self._bytes_sent, self._until, chosen)
        if self._keeps_all or not may_send_again:
            if self.running.get(episode.id[0]) is episode:
                self.open_bytes -= episode.size
            elif self._recent.get(episode.id) is episode:
                self._recent_bytes -= episode.size
            episode.forget_rows()
        return submission

    def _forget_recent(self, most_bytes: float) -> None:
        while self._recent and self._recent_bytes > most_bytes:
            self._recent_bytes -= self._recent.popitem(last=False)[1].size + _EPISODE_BYTES

    def _send_the_longest(self, calls: Calls, limit: float) -> None:
        if self.open_bytes > limit:
            episodes = sorted(self.running.values(), key=lambda episode: episode.size)
            staying = np.searchsorted(np.cumsum([one.size for one in episodes]), limit * _AFTER_CUTTING, side="right")
            calls.add([self._submit(episode, chosen=False).entry() for episode in episodes[staying:]])

    def _cut_the_longest(self, limit: float) -> None:
        """The short episodes stay whole, and the others share what is left evenly."""
        ascending = np.sort([episode.size for episode in self.running.values()])
        left = limit * _AFTER_CUTTING - (np.cumsum(ascending) - ascending)
        most = float(np.max(left / np.arange(len(ascending), 0, -1)))
        for episode in self.running.values():
            if episode.size > most and (cut := episode.cut_to(most)) and not self._warned_of_cut:
                self._warned_of_cut = True
                _log.warning(
                    "The traces of running episodes fill their %g MB, so long episodes keep only the last steps of "
                    "their largest traces, such as %r. Keep(open_mb=) gives them more. (shown once)",
                    self._keep.open_mb,
                    cut[0],
                )
        self.open_bytes = sum(episode.size for episode in self.running.values())


class Keepers:
    """All of a writer's keepers, and the non-finite values that were logged before their episodes' traces."""

    def __init__(self) -> None:
        self._bytes_sent = BytesSent()
        self._keepers: dict[tuple[Keep, bool], Keeper] = {}
        self._waiting: OrderedDict[tuple[str, bool], dict[tuple[int, NonFiniteCause], Moment]] = OrderedDict()
        self._order = itertools.count(_AFTER_EVERY_ROW)

    def __bool__(self) -> bool:
        return bool(self._keepers)

    def get(self, keep: Keep, evaluation: bool, *, create: bool) -> Keeper | None:
        if create and (keep, evaluation) not in self._keepers:
            self._keepers[keep, evaluation] = Keeper(keep, evaluation, self._bytes_sent)
        return self._keepers.get((keep, evaluation))

    def open_bytes_besides(self, keeper: Keeper) -> int:
        return sum(other.open_bytes for other in self._keepers.values() if other is not keeper)

    def note_non_finite(
        self, calls: Calls, values: Iterable[tuple[EpisodeId, NonFiniteCause, int]], evaluation: bool
    ) -> None:
        """Take values that were logged apart from any block, each with its RL step, in the order of time."""
        onsets: dict[Keeper, list[Onset]] = {
            keeper: [] for (_, kind), keeper in self._keepers.items() if kind == evaluation
        }
        for (environment, number), cause, rl_step in values:
            moment = rl_step, next(self._order)
            for keeper, listed in onsets.items():
                if episode := keeper.find_open_or_recent(environment, number):
                    listed.append(Onset(moment, cause, episode))
                    break
            else:
                waiting = self._waiting.setdefault((environment, evaluation), {})
                if len(waiting) < _MOST_WAITING_EACH:
                    waiting.setdefault((number, cause), moment)
                if len(self._waiting) > _MOST_WAITING_ENVIRONMENTS:
                    self._waiting.popitem(last=False)
        for keeper, listed in onsets.items():
            if listed:
                if keeper.note_onsets(listed):
                    keeper.keep_the_worst((), {})
                keeper.send(calls)

    def take_waiting(self, keeper: Keeper, env_ids: Sequence[str], evaluation: bool) -> list[Onset]:
        """The onsets that were waiting for the episodes of a block."""
        onsets = []
        for environment in env_ids if self._waiting else ():
            for (number, cause), moment in self._waiting.pop((environment, evaluation), {}).items():
                if episode := keeper.find(environment, number):
                    onsets.append(Onset(moment, cause, episode))
                elif (latest := keeper.running.get(environment)) and latest.number < number:
                    self._waiting.setdefault((environment, evaluation), {})[number, cause] = moment
        return onsets

    def end_running(self, calls: Calls, env_ids: Sequence[str], evaluation: bool) -> None:
        for (_, kind), keeper in self._keepers.items():
            if kind == evaluation:
                keeper.end_running(calls, env_ids)

    def end(self, calls: Calls) -> None:
        for keeper in self._keepers.values():
            keeper.end(calls)
