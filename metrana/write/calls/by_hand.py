"""Keeping calls made *by hand*, `log_rl_environment_step` and `log_rl_episode`, in order with the episode engine."""

from collections.abc import Mapping, Sequence

import numpy as np

from metrana.model.series import Scale
from metrana.store.points import ENVIRONMENT_MASK
from metrana.write.calls.state import Calls
from metrana.write.calls.streams import REWARD, is_evaluation
from metrana.write.calls.validation import check_environments, series_identity


def catch_up_if_shared(
    calls: Calls, name: str, metric_name: object, env_ids: Sequence[str], labels: object, evaluation: object
) -> None:
    """Before a call that may log the series `name`, which the engine writes too: let the engine's steps come first.

    Any other series only adds to episodes, in whichever order they arrive, and so is spared the work.
    """
    is_named = (
        name in metric_name if isinstance(metric_name, Mapping) else type(metric_name) is str and metric_name == name
    )
    if is_named and (labels is None or calls.waiting_rounds or is_numbered_by_engine(calls, labels, evaluation)):
        calls.catch_up(check_environments(env_ids))


def is_numbered_by_engine(calls: Calls, labels: object, evaluation: object) -> bool:
    """Whether the engine has numbered rewards that have these labels."""
    return series_identity(REWARD, Scale.ENVIRONMENT_STEP, labels, evaluation) in calls.streams.by_engine


def note_non_finite(calls: Calls, series: Sequence[int], places: Sequence[bytes], data: bytes) -> None:
    """Tell the trace keeper of a NaN or an infinity in a buffer entry.

    `series` are the numbers of its series, and `places` its streams, episodes and RL steps.
    """
    values = np.frombuffer(data).reshape(-1, len(series))
    if calls.note_values is None or np.isfinite(values).all():
        return
    streams, episodes, rl_steps = (np.frombuffer(column, np.int64) for column in places)
    names = calls.buffer.names
    for number, column in zip(series, values.T, strict=True):
        identity, place = names.series[number], (names.environments, streams & ENVIRONMENT_MASK, episodes, rl_steps)
        calls.note_values(calls, identity.metric, column, *place, is_evaluation(identity))
