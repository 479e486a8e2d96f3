"""Everything that a run has of its episodes."""

from metrana.query import QueryClient


def stored_episodes(store, run="run", evaluation=False):
    """By environment and number, each `FetchedEpisode` with its first and last RL step."""
    with QueryClient(store) as client:
        rows = client.fetch_rl_episodes(run, evaluation=evaluation)
        return {
            (row.environment_id, row.episode): (
                client.fetch_episode(run, row.environment_id, row.episode, evaluation=evaluation),
                (row.first_rl_step, row.last_rl_step),
            )
            for row in rows.itertuples()
        }


def run_series(store, name, run="run"):
    with QueryClient(store) as client:
        frame = client.fetch_float_series(run, f"{name}(scale=ML_STEP)")
    return dict(zip(frame.index.get_level_values(-1), frame.iloc[:, 0], strict=True))
