"""Episode results and attributes whose rows each have their own RL step."""

from typing import Any

from metrana.write.calls.attribute_calls import log_environment_attributes
from metrana.write.calls.episode_calls import log_episodes
from metrana.write.calls.state import Calls


def log_episode_rows(calls: Calls, *arguments: Any) -> None:
    ids, slots, episode, rl_step, values, labels, evaluation, time = arguments
    for row, slot in enumerate(slots):
        own = {name: float(column[row]) for name, column in values.items()}
        log_episodes(
            calls, own, None, int(rl_step[row]), evaluation, int(episode[row]), ids[slot], labels, int(time[row])
        )


def log_attribute_rows(calls: Calls, *arguments: Any) -> None:
    ids, slots, episode, rl_step, columns, _ = arguments
    for row, slot in enumerate(slots):
        own = {path: column[row] for path, column in columns.items()}
        log_environment_attributes(calls, ids[slot], own, int(episode[row]), int(rl_step[row]))
