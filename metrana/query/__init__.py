"""Reading a store: `QueryClient`, and the selectors that its calls take."""

from metrana.model.attributes import AttributeKind
from metrana.model.errors import (
    EarlierEpisodeWarning,
    EmptyResultWarning,
    IncompleteEpisodeWarning,
    MetranaQueryError,
    MixedEvaluationWarning,
    NoMatchingAttributeWarning,
    NoMatchingSeriesWarning,
    NonFiniteWarning,
    QueryNotFoundError,
    QueryTimeoutError,
    QueryTypeError,
    QueryValueError,
    UnevenRunsWarning,
    VaryingAttributeWarning,
)
from metrana.model.series import Scale
from metrana.model.video import Video
from metrana.query.client import QueryClient
from metrana.query.conditions import ENV_ID, ENV_LATEST_EPISODE, ENV_LATEST_RL_STEP, AttrFilter, AttrOrderBy, Condition
from metrana.query.groupings import Bins, Label, RLAggregation
from metrana.query.selections import AttributeFilter, EnvironmentsSelection, MetricFilter, RunsSelection
from metrana.query.selectors import SeriesFilter, SeriesOrderBy, SeriesQuery, SeriesSummary, SummaryFunction
from metrana.query.sql.definitions import AttributeDefinition, MetricDefinition, SeriesDefinition
from metrana.query.sql.info import RLInfo
from metrana.query.timeline import Episode, EpisodeRange, RLStep, RLStepRange, StepRange, TotalStepRange, WallTimeRange
from metrana.query.within.content_filters import Has, TextFilter
from metrana.query.within.fetched import FetchedEpisode
from metrana.query.within.replaying import ReplayError

__all__ = [
    "ENV_ID",
    "ENV_LATEST_EPISODE",
    "ENV_LATEST_RL_STEP",
    "AttrFilter",
    "AttrOrderBy",
    "AttributeDefinition",
    "AttributeFilter",
    "AttributeKind",
    "Bins",
    "Condition",
    "EarlierEpisodeWarning",
    "EmptyResultWarning",
    "EnvironmentsSelection",
    "Episode",
    "EpisodeRange",
    "FetchedEpisode",
    "Has",
    "IncompleteEpisodeWarning",
    "Label",
    "MetranaQueryError",
    "MetricDefinition",
    "MetricFilter",
    "MixedEvaluationWarning",
    "NoMatchingAttributeWarning",
    "NoMatchingSeriesWarning",
    "NonFiniteWarning",
    "QueryClient",
    "QueryNotFoundError",
    "QueryTimeoutError",
    "QueryTypeError",
    "QueryValueError",
    "RLAggregation",
    "RLInfo",
    "RLStep",
    "RLStepRange",
    "ReplayError",
    "RunsSelection",
    "Scale",
    "SeriesDefinition",
    "SeriesFilter",
    "SeriesOrderBy",
    "SeriesQuery",
    "SeriesSummary",
    "StepRange",
    "SummaryFunction",
    "TextFilter",
    "TotalStepRange",
    "UnevenRunsWarning",
    "VaryingAttributeWarning",
    "Video",
    "WallTimeRange",
]
