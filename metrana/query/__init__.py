"""Reading a store: `QueryClient`, and the selectors that its calls take."""

from metrana.model.attributes import AttributeKind
from metrana.model.errors import (
    EarlierEpisodeWarning,
    EmptyResultWarning,
    IncompleteEpisodeWarning,
    MetranaQueryError,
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
from metrana.model.series import Scale
from metrana.model.video import Video
from metrana.query.client import QueryClient
from metrana.read.conditions import ENV_ID, ENV_LATEST_EPISODE, ENV_LATEST_RL_STEP, AttrFilter, AttrOrderBy, Condition
from metrana.read.groupings import Bins, Label, RLAggregation
from metrana.read.listings import AttributeDefinition, MetricDefinition, SeriesDefinition
from metrana.read.selections import AttributeFilter, EnvironmentsSelection, MetricFilter, RunsSelection
from metrana.read.selectors import SeriesFilter, SeriesOrderBy, SeriesQuery, SeriesSummary, SummaryFunction
from metrana.read.sql.info import RLInfo
from metrana.read.timeline import Episode, EpisodeRange, RLStep, RLStepRange, StepRange, TotalStepRange, WallTimeRange
from metrana.read.within.content_filters import Has, TextFilter
from metrana.read.within.fetched import FetchedEpisode
from metrana.read.within.replaying import ReplayError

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
    "MissingTracesWarning",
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
    "SampledSummariesWarning",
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
