"""Episodes that a script ends by itself, as with `for step in range(200)`, though the environment would go on."""

from collections.abc import Hashable

from metrana.recording.environment import EnvironmentRecorder

from .hooks import guard

# So many episodes without a return are worth a warning. With fewer, it would follow a loop's ordinary first resets.
_MANY_CUT, _LARGE_SHARE = 10, 0.2


class StepLimit:
    """Tells a script's own time limit from a reset in mid-episode, as after a trial or at the end of a batch.

    No episode is longer than the limit, and the same line of code goes on to step the next one.
    """

    def __init__(self) -> None:
        self._limit: int | None = None
        self._longest = self._episodes = self._cut = 0
        self._line: Hashable = None

    def before_reset(self, episode: EnvironmentRecorder, line: Hashable) -> None:
        """`line` steps the episode to come."""
        if episode.running and episode.length >= max(self._longest, 1) and line == self._line:
            self._limit = episode.length
        self.end_if_reached(episode)
        if line == self._line or not episode.running:  # a trial's length says nothing of the limit
            self._longest = max(self._longest, episode.length)
        self._line, self._episodes, self._cut = line, self._episodes + 1, self._cut + episode.running
        if self._cut >= max(_MANY_CUT, _LARGE_SHARE * self._episodes):
            guard.warn(
                "cut",
                "The script resets many episodes before they end. They have no return, so the mean return is only of "
                "the others. To count them, end them in a wrapper that returns truncated=True.",
            )

    def end_if_reached(self, episode: EnvironmentRecorder) -> None:
        if episode.running and episode.length == self._limit:
            episode.end(truncated=True)
