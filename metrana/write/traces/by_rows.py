"""Episode results and attributes in which an environment may come more than once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from metrana.write.calls.attribute_calls import log_environment_attributes
from metrana.write.calls.episode_calls import log_episodes
from metrana.write.calls.state import Calls


def log_episode_rows(
    calls: Calls,
    ids: Sequence[str],
    slots: Any,
    episode: Any,
    rl_step: int,
    values: Mapping[str, Any],
    labels: Any,
    evaluation: bool,
) -> None:
    left = np.arange(len(slots))
    while len(left):
        at = left[np.unique(slots[left], return_index=True)[1]]
        named, names = {name: own[at] for name, own in values.items()}, [ids[slot] for slot in slots[at]]
        log_episodes(calls, named, None, rl_step, evaluation, episode[at], names, labels, None)
        left = np.setdiff1d(left, at)


def log_attribute_rows(
    calls: Calls,
    ids: Sequence[str],
    slots: Any,
    episode: Any,
    rl_step: int,
    columns: Mapping[str, Any],
    evaluation: bool,
) -> None:
    for row, slot in enumerate(slots):
        own = {path: column[row] for path, column in columns.items()}
        log_environment_attributes(calls, ids[slot], own, int(episode[row]), rl_step)
