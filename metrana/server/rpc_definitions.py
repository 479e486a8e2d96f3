"""Which attributes and metrics the environments of one run, or of several, have."""

from collections.abc import Iterable

from fastapi import APIRouter, Request

from metrana import query
from metrana.server import requests
from metrana.server.listing import listed
from metrana.server.responses import AttributeDefinition, AttributeDefinitions, MetricDefinition, MetricDefinitions, rpc

router = APIRouter()


def _attributes(definitions: Iterable[query.AttributeDefinition], body: requests.Message) -> AttributeDefinitions:
    page = listed((((each.path, str(each.kind)), each) for each in definitions), body)
    leaves = [
        AttributeDefinition.model_validate({"path": each.path, "kind": requests.KIND_PREFIX + str(each.kind).upper()})
        for each in page.leaves
    ]
    return AttributeDefinitions(attribute_defs=leaves, directories=page.directories, resume_token=page.resume_token)


def _metrics(definitions: Iterable[query.MetricDefinition], body: requests.Message) -> MetricDefinitions:
    page = listed((((each.metric_name, str(each.scale)), each) for each in definitions), body)
    leaves = [
        MetricDefinition(metric_name=each.metric_name, scale=str(each.scale), label_keys=sorted(each.label_keys))
        for each in page.leaves
    ]
    return MetricDefinitions(metric_definitions=leaves, directories=page.directories, resume_token=page.resume_token)


@rpc(router, "rl-attribute-definitions:list", "ListRLAttributesDefinitions")
def list_attributes(body: requests.ListAttributeDefinitions, request: Request) -> AttributeDefinitions:
    """The paths and kinds of the attributes of a run's environments, or of one of them."""
    definitions = body.client(request).list_rl_env_attribute_definitions(
        body.run, environment=body.environment, filter=body.attr_filter.filter()
    )
    return _attributes(definitions, body)


@rpc(router, "rl-attribute-definitions:browse", "BrowseRLAttributesDefinitions")
def browse_attributes(body: requests.BrowseAttributeDefinitions, request: Request) -> AttributeDefinitions:
    """One directory of those attributes."""
    return list_attributes(body, request)


@rpc(router, "rl-attribute-definitions:list-across-runs", "ListRLAttributesDefinitionsAcrossRuns")
def list_attributes_across(body: requests.ListAttributeDefinitionsAcrossRuns, request: Request) -> AttributeDefinitions:
    """The attributes that any environment of any of the runs has."""
    client = body.client(request)
    definitions = client.list_rl_env_attribute_definitions_across_runs(body.runs, filter=body.attr_filter.filter())
    return _attributes(definitions, body)


def _metrics_of_run(
    body: requests.ListMetricDefinitions | requests.BrowseMetricDefinitions, request: Request
) -> MetricDefinitions:
    definitions = body.client(request).list_rl_env_metric_definitions(
        body.run, environments=body.environments or None, **body.arguments()
    )
    return _metrics(definitions, body)


@rpc(router, "rl-environment-metric-definitions:list", "ListRLEnvironmentMetricDefinitions")
def list_metrics(body: requests.ListMetricDefinitions, request: Request) -> MetricDefinitions:
    """The metrics of a run's environments, or of some of them."""
    return _metrics_of_run(body, request)


@rpc(router, "rl-environment-metric-definitions:browse", "BrowseRLEnvironmentMetricDefinitions")
def browse_metrics(body: requests.BrowseMetricDefinitions, request: Request) -> MetricDefinitions:
    """One directory of the metrics of the given environments."""
    return _metrics_of_run(body, request)


@rpc(router, "rl-environment-metric-definitions:list-across-runs", "ListRLEnvironmentMetricDefinitionsAcrossRuns")
def list_metrics_across(body: requests.ListMetricDefinitionsAcrossRuns, request: Request) -> MetricDefinitions:
    """The metrics that any environment of any of the runs has."""
    return _metrics(
        body.client(request).list_rl_env_metric_definitions_across_runs(body.runs, **body.arguments()), body
    )


@rpc(router, "rl-environment-metric-definitions:browse-across-runs", "BrowseRLEnvironmentMetricDefinitionsAcrossRuns")
def browse_metrics_across(body: requests.BrowseMetricDefinitionsAcrossRuns, request: Request) -> MetricDefinitions:
    """One directory of those metrics."""
    return list_metrics_across(body, request)
