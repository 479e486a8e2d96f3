"""Logging for reinforcement learning: every step of every environment, in a database you own."""

import pkgutil

from metrana.housekeeping import delete_run, reclaim_space, rename_run, set_notes, tag_run, upgrade
from metrana.model.errors import (
    EarlierEpisodeWarning,
    EmptyResultWarning,
    IncompleteEpisodeWarning,
    MetranaError,
    MetranaMissingExtraError,
    MetranaNotInitializedError,
    MetranaQueryError,
    MetranaRunAlreadyExistsError,
    MetranaRunTakenOverError,
    MetranaStoreError,
    MetranaValidationError,
    MetranaWarning,
    MissingTracesWarning,
    MixedEvaluationWarning,
    NoMatchingAttributeWarning,
    NoMatchingSeriesWarning,
    NonFiniteWarning,
    QueryNotFoundError,
    QueryTimeoutError,
    QueryTypeError,
    QueryValueError,
    SampledSummariesWarning,
    UnevenRunsWarning,
    VaryingAttributeWarning,
)
from metrana.model.keep import Keep
from metrana.model.series import Scale
from metrana.write.api import (
    add_tags,
    close,
    flush,
    get_env_last_rl_step_and_episode,
    get_last_step,
    init,
    log,
    log_attributes,
    log_config,
    log_env_attributes,
    log_rl_environment_step,
    log_rl_episode,
    log_rollout,
    log_text,
    log_video,
    open_video,
    remove_tags,
)
from metrana.write.run import Run
from metrana.write.sending.folder_sync import SyncReport
from metrana.write.sending.replay import sync
from metrana.write.traces.media_calls import VideoWriter

__version__ = "0.3.0"

__all__ = [
    "EarlierEpisodeWarning",
    "EmptyResultWarning",
    "IncompleteEpisodeWarning",
    "Keep",
    "MetranaError",
    "MetranaMissingExtraError",
    "MetranaNotInitializedError",
    "MetranaQueryError",
    "MetranaRunAlreadyExistsError",
    "MetranaRunTakenOverError",
    "MetranaStoreError",
    "MetranaValidationError",
    "MetranaWarning",
    "MissingTracesWarning",
    "MixedEvaluationWarning",
    "NoMatchingAttributeWarning",
    "NoMatchingSeriesWarning",
    "NonFiniteWarning",
    "QueryNotFoundError",
    "QueryTimeoutError",
    "QueryTypeError",
    "QueryValueError",
    "Run",
    "SampledSummariesWarning",
    "Scale",
    "SyncReport",
    "UnevenRunsWarning",
    "VaryingAttributeWarning",
    "VideoWriter",
    "__version__",
    "add_tags",
    "close",
    "delete_run",
    "flush",
    "get_env_last_rl_step_and_episode",
    "get_last_step",
    "init",
    "log",
    "log_attributes",
    "log_config",
    "log_env_attributes",
    "log_rl_environment_step",
    "log_rl_episode",
    "log_rollout",
    "log_text",
    "log_video",
    "open_video",
    "reclaim_space",
    "remove_tags",
    "rename_run",
    "set_notes",
    "sync",
    "tag_run",
    "upgrade",
]

# `metrana.callbacks` and `metrana.integrations` live beside this package in a checkout.
__path__ = pkgutil.extend_path(__path__, __name__)
