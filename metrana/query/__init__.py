"""Reading a store: `QueryClient`, and the selectors that its calls take."""

from metrana.model.attributes import AttributeKind
from metrana.model.errors import (
    IncompleteEpisodeWarning,
    MetranaQueryError,
    NoMatchingAttributeWarning,
    NoMatchingSeriesWarning,
    NonFiniteWarning,
    QueryNotFoundError,
    QueryTimeoutError,
    QueryTypeError,
    QueryValueError,
)
from metrana.model.series import Scale
from metrana.query.conditions import ENV_ID, ENV_LATEST_EPISODE, ENV_LATEST_RL_STEP, AttrFilter, AttrOrderBy, Condition
from metrana.query.groupings import Bins, Label, RLAggregation
from metrana.query.selections import AttributeFilter, EnvironmentsSelection, MetricFilter, RunsSelection
from metrana.query.selectors import SeriesFilter, SeriesOrderBy, SeriesQuery, SeriesSummary, SummaryFunction
from metrana.query.timeline import Episode, EpisodeRange, RLStep, RLStepRange, StepRange, TotalStepRange, WallTimeRange

__all__ = [
    "ENV_ID",
    "ENV_LATEST_EPISODE",
    "ENV_LATEST_RL_STEP",
    "AttrFilter",
    "AttrOrderBy",
    "AttributeFilter",
    "AttributeKind",
    "Bins",
    "Condition",
    "EnvironmentsSelection",
    "Episode",
    "EpisodeRange",
    "IncompleteEpisodeWarning",
    "Label",
    "MetranaQueryError",
    "MetricFilter",
    "NoMatchingAttributeWarning",
    "NoMatchingSeriesWarning",
    "NonFiniteWarning",
    "QueryNotFoundError",
    "QueryTimeoutError",
    "QueryTypeError",
    "QueryValueError",
    "RLAggregation",
    "RLStep",
    "RLStepRange",
    "RunsSelection",
    "Scale",
    "SeriesFilter",
    "SeriesOrderBy",
    "SeriesQuery",
    "SeriesSummary",
    "StepRange",
    "SummaryFunction",
    "TotalStepRange",
    "WallTimeRange",
]
