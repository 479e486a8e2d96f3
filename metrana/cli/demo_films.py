"""Video and text for a few episodes of the demo, made from their stored traces."""

import importlib.util

import numpy as np

import metrana
from metrana.query import QueryClient

_HEIGHT, _WIDTH = 216, 384
_PIXELS_PER_METRE = 112
_FILMED = 4


def annotate(run: metrana.Run, name: str, client: QueryClient) -> None:
    """Give the faulty motor's worst episodes, and the example of the dip's explanation, a log and a film."""
    worst = client.fetch_rl_episodes(
        name,
        filter='attr(firmware) != "1.4"',
        order_by="episode_reward:avg ASC",
        max_episodes=_FILMED,
        completed=True,
        evaluation=False,
    )
    columns = ["environment_id", "episode"]
    for environment, number in {
        *worst[columns].itertuples(False),
        *client.explain(name).findings[columns].itertuples(False),
    }:
        episode = client.fetch_episode(name, environment, number)
        for step, force in episode.steps["info/motor_force"].items():
            wanted = "right" if episode.traces["action"][step] else "left"
            done = "stalled" if np.isnan(force) else f"gave {force:+g} N"
            run.log_text("motor", f"Asked to push {wanted}; {done}.", episode=number, env_id=environment, env_step=step)
        if importlib.util.find_spec("av"):
            frames = [_picture(state, episode.attributes["pole_length"]) for state in episode.traces["observation"]]
            run.log_video("camera", frames, episode=number, env_id=environment, fps=5)


def _picture(state: np.ndarray, pole_length: float) -> np.ndarray:
    position, _, angle, _ = state
    rows, columns = np.mgrid[:_HEIGHT, :_WIDTH]
    x, y = (columns - _WIDTH / 2) / _PIXELS_PER_METRE - position, (0.85 * _HEIGHT - rows) / _PIXELS_PER_METRE
    along, across = x * np.sin(angle) + y * np.cos(angle), x * np.cos(angle) - y * np.sin(angle)
    frame = np.full((_HEIGHT, _WIDTH, 3), 240, dtype=np.uint8)
    frame[abs(y + 0.14) < 0.015] = 150
    frame[(abs(x) < 0.3) & (abs(y) < 0.12)] = (53, 101, 214)
    frame[(abs(across) < 0.04) & (along > 0) & (along < pole_length)] = (224, 123, 22)
    return frame
