"""The bodies of the JSON API's requests."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator
from pydantic.alias_generators import to_camel

from metrana.query import AttributeFilter, Episode, EpisodeRange, QueryClient, RLStep, RLStepRange
from metrana.server import limits
from metrana.store.tokens import Grant

_Item = TypeVar("_Item")


def _whole_number(value: object) -> int:
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,20}", value):
        return int(value)
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise ValueError("must be an integer, or a string of its digits")


_INT64_SCHEMA = WithJsonSchema(
    {"anyOf": [{"type": "string", "format": "int64"}, {"type": "integer", "format": "int64"}]}
)
Int64 = Annotated[int, Field(ge=0, le=2**53), BeforeValidator(_whole_number), _INT64_SCHEMA]
Limit = Annotated[int, Field(ge=1, le=limits.MAX_PAGE), BeforeValidator(_whole_number), _INT64_SCHEMA]
Items = Annotated[list[_Item], Field(max_length=limits.MAX_LIST_ITEMS)]

KIND_PREFIX = "ATTR_KIND_"
AGGREGATION_PREFIX = "RL_ENVIRONMENTS_AGGREGATION_"
Kind = Literal[
    "ATTR_KIND_BOOL",
    "ATTR_KIND_STRING",
    "ATTR_KIND_FLOAT",
    "ATTR_KIND_INT",
    "ATTR_KIND_STRING_SET",
    "ATTR_KIND_TIMESTAMP",
]
Aggregation = Literal[
    "RL_ENVIRONMENTS_AGGREGATION_AVG",
    "RL_ENVIRONMENTS_AGGREGATION_MIN",
    "RL_ENVIRONMENTS_AGGREGATION_MAX",
    "RL_ENVIRONMENTS_AGGREGATION_SUM",
    "RL_ENVIRONMENTS_AGGREGATION_STD",
    "RL_ENVIRONMENTS_AGGREGATION_MEDIAN",
]


def _example(**fields: Any) -> ConfigDict:
    return ConfigDict(
        json_schema_extra={"examples": [{"workspace": "default", "project": "default", "run": "", **fields}]}
    )


class Message(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, extra="forbid")


class _OneOf(Message):
    @model_validator(mode="after")
    def _exactly_one(self) -> "_OneOf":
        names = type(self).model_fields
        if sum(getattr(self, name) is not None for name in names) != 1:
            raise ValueError(f"set exactly one of {' and '.join(map(to_camel, names))}")
        return self


class ScaleSelector(_OneOf):
    episode: Int64 | None = None
    rl_step: Int64 | None = None

    def anchor(self) -> Episode | RLStep:
        return RLStep(self.rl_step or 0) if self.episode is None else Episode(self.episode)


class Bounds(Message):
    from_step: Int64 | None = Field(default=None, description="Included. The default is 0.")
    to_step: Int64 | None = Field(default=None, description="Included. The default is the run's latest.")


class RangeSelector(_OneOf):
    episode_range: Bounds | None = None
    rl_step_range: Bounds | None = None

    def range(self) -> EpisodeRange | RLStepRange:
        bounds = self.episode_range or self.rl_step_range or Bounds()
        return (EpisodeRange if self.episode_range else RLStepRange)(bounds.from_step, bounds.to_step)


class AttrFilter(Message):
    kinds: Items[Kind] = []
    regex: str | None = Field(default=None, description="An RE2 search in the path.")
    prefix_path: str | None = None

    def filter(self) -> AttributeFilter:
        return AttributeFilter(self.prefix_path, self.regex, [kind.removeprefix(KIND_PREFIX) for kind in self.kinds])


def grant_in(request: Request) -> Grant | None:
    """What the caller's token allows. None unless this is a team's server."""
    return getattr(request.state, "grant", None)


def client_for(request: Request, workspace: str, project: str) -> QueryClient:
    """Every route that reads gets its client here, so that none can pass a token's workspace."""
    client = request.app.state.client.scoped(workspace_name=workspace, project_name=project)
    if (grant := grant_in(request)) is not None:
        grant.check_workspace(workspace)
        client._reader = replace(client._reader, sees_one_workspace=grant.workspace is not None)
    return client


def shown_store(request: Request) -> str:
    """The address by which the caller would reach the store from Python. A team's database is not theirs to know."""
    if grant_in(request) is None:
        return str(request.app.state.location)
    scheme = "https" if request.headers.get("x-forwarded-proto") == "https" else request.url.scheme
    return str(request.base_url.replace(scheme=scheme)).rstrip("/")


class InProject(Message):
    workspace: str = "default"
    project: str = "default"

    def client(self, request: Request) -> QueryClient:
        return client_for(request, self.workspace, self.project)


class OfOneKind(InProject):
    evaluation: bool | None = Field(default=None, description="Only evaluation data, or if false only training data.")

    def client(self, request: Request) -> QueryClient:
        return super().client(request).scoped(evaluation=self.evaluation)


class InRun(OfOneKind):
    run: str


class AcrossRuns(OfOneKind):
    runs: list[str] = Field(min_length=1, max_length=limits.MAX_RUNS)


class Paged(Message):
    limit: Limit = limits.DEFAULT_PAGE
    resume_token: str | None = Field(default=None, description="From the previous page.")


class Browsing(Message):
    directory: str = Field(default="", description="The level of the / hierarchy to list. The default is the top.")


class ListEnvironments(InRun):
    model_config = _example(seriesSummaries=["episode_reward(scale=EPISODE):avg"], limit="5")

    scale_selector: ScaleSelector | None = None
    limit: Limit = limits.DEFAULT_PAGE
    offset: Int64 = 0
    filter: str | None = Field(default=None, description="A condition in the expression language.")
    order_by: str | None = None
    series_summaries: Items[str] = []
    attribute_paths: Items[str] = []
    per_episode: bool = Field(default=False, description="A row for each episode there, with its own attributes.")
    ended_in: Bounds | None = Field(
        default=None, description="With perEpisode, only those that ended in these RL steps."
    )


class ListAttributes(InRun):
    environment: str
    episode: Int64 | None = Field(default=None, description="The default is the latest values.")
    attr_filter: AttrFilter = AttrFilter()


class BrowseAttributes(Browsing, ListAttributes):
    pass


class AttributeDefinitionQuery(Paged):
    attr_filter: AttrFilter = AttrFilter()


class ListAttributeDefinitions(AttributeDefinitionQuery, InRun):
    environment: str | None = None


class BrowseAttributeDefinitions(Browsing, ListAttributeDefinitions):
    pass


class ListAttributeDefinitionsAcrossRuns(AttributeDefinitionQuery, AcrossRuns):
    pass


class MetricDefinitionQuery(Paged):
    metric_name_prefixes: Items[str] = []
    regex: str | None = Field(default=None, description="An RE2 search in the metric's name.")
    scales: Items[str] = Field(default=[], description="EPISODE or ENVIRONMENT_STEP.")

    def arguments(self) -> dict[str, Any]:
        return {"prefixes": self.metric_name_prefixes or None, "regex": self.regex, "scales": self.scales or None}


class ListMetricDefinitions(MetricDefinitionQuery, InRun):
    environments: Items[str] = []


class BrowseMetricDefinitions(Browsing, MetricDefinitionQuery, InRun):
    environments: Items[str] = Field(min_length=1)


class ListMetricDefinitionsAcrossRuns(MetricDefinitionQuery, AcrossRuns):
    pass


class BrowseMetricDefinitionsAcrossRuns(Browsing, ListMetricDefinitionsAcrossRuns):
    pass


class ListBuckets(InRun):
    model_config = _example(
        environments=["env-0"],
        scaleSelector={"episode": "0"},
        seriesQueries=["reward(scale=ENVIRONMENT_STEP)"],
        useSpecializedRlSeriesBuckets=True,
    )

    environment: str | None = None
    environments: Items[str] = []
    scale_selector: ScaleSelector | None = None
    series_queries: Items[str] = Field(min_length=1)
    include_timestamps: bool = False
    buckets_count: Int64 = 1000
    use_specialized_rl_series_buckets: bool = Field(default=False, description="Needed for more than one environment.")

    @model_validator(mode="after")
    def _fits_its_layout(self) -> "ListBuckets":
        if (self.environment is None) == (not self.environments):
            raise ValueError("set exactly one of environment and environments")
        if not self.use_specialized_rl_series_buckets and (len(self.environments) > 1 or self.include_timestamps):
            raise ValueError("several environments, and includeTimestamps, need useSpecializedRlSeriesBuckets")
        return self


class Aggregate(InRun):
    model_config = _example(
        rangeSelector={"rlStepRange": {}},
        seriesExpression="episode_reward(scale=EPISODE):avg",
        aggregations=["RL_ENVIRONMENTS_AGGREGATION_AVG"],
        bucketsCount="10",
    )

    range_selector: RangeSelector
    series_expression: str
    aggregations: Items[Aggregation] = Field(min_length=1)
    filter: str | None = Field(default=None, description="A condition in the expression language.")
    groupings: Items[str] = []
    buckets_count: Int64 | None = None
    bucket_width: float | None = Field(default=None, allow_inf_nan=False)
