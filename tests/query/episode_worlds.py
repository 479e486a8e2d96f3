"""Random runs for the tests of episodes."""

from tests.query.histories import History


class KeptApart(History):
    """One environment has evaluation alone, and the others training alone."""

    def _is_own(self, series, name):
        return ("evaluation" in dict(series.labels)) == (name == self._environments[0])

    def _log_steps(self, series, positions):
        if own := {name: pairs for name, pairs in positions.items() if self._is_own(series, name)}:
            super()._log_steps(series, own)

    def _log_episode(self, series, name, episode, rl_step):
        if self._is_own(series, name):
            super()._log_episode(series, name, episode, rl_step)


def write_runs(store, seed):
    apart = KeptApart(store, "apart", f"{seed}/apart", 4).ragged(8).short_episodes(3, 7).long_episodes(10)
    return [
        apart.rewind().short_episodes(2, 70).short_episodes(2, 5, jump=2).ragged(4).close(),
        History(store, "shared", f"{seed}/shared", 3).ragged(8).short_episodes(2, 9).rewind().ragged(3).close(),
    ]
