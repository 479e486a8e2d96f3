"""A run's extent, its table of environments, and one environment's attributes."""

from fastapi import APIRouter, Request

from metrana.query import RLStepRange
from metrana.read.arguments import summary
from metrana.read.rendering import render_name
from metrana.server import requests, responses
from metrana.server.limits import check_size
from metrana.server.listing import listed
from metrana.server.responses import Attribute, Summary, cells, rpc, value_fields

router = APIRouter()

_FIXED_COLUMNS = 4


@rpc(router, "rl-info:get", "GetRLInfo")
def get_info(body: requests.InRun, request: Request) -> responses.Info:
    """How many environments a run has, and how far they have got. A count of 0 means a run with no RL data."""
    info = body.client(request).get_rl_info(body.run)
    return responses.Info(
        number_of_environments=info.environments_count,
        latest_episode=info.latest_episode,
        latest_rl_step=info.latest_rl_step,
    )


@rpc(router, "rl-environments:list", "ListRLEnvironments")
def list_environments(body: requests.ListEnvironments, request: Request) -> responses.Environments:
    """One page of the environments at an episode or an RL step, with the attributes and summaries asked for."""
    summaries = {text: summary(text, "seriesSummaries") for text in body.series_summaries}
    paths = list(dict.fromkeys(body.attribute_paths))
    frame = body.client(request).fetch_rl_envs(
        body.run,
        at=body.scale_selector.anchor() if body.scale_selector else None,
        filter=body.filter or None,
        order_by=body.order_by or None,
        attributes=paths,
        series_summaries=list(dict.fromkeys(summaries.values())),
        max_environments=body.limit,
        skip=body.offset,
        per_episode=body.per_episode,
        ended_in=RLStepRange(body.ended_in.from_step, body.ended_in.to_step) if body.ended_in else None,
    )
    check_size(request, len(frame) * max(1, len(frame.columns) - _FIXED_COLUMNS))
    named = [(str(name), cells(column)) for name, column in frame.items()]
    fixed, columns = dict(named[:_FIXED_COLUMNS]), dict(named)
    if body.per_episode:
        fixed = {"environment_id": fixed["environment_id"], "current_episode": fixed["episode"]}
    # An attribute that has the name of a fixed column is headed by its expression.
    headings = {path: text if (text := f"attr({render_name(path)})") in columns else path for path in paths}
    asked = [(text, summaries[text].render()) for text in body.series_summaries]
    taken = {*headings.values(), *(heading for _, heading in asked)}
    of_patterns = [(name, name) for name, _ in named[_FIXED_COLUMNS:] if name not in taken]
    environments = [
        responses.Environment(
            **{name: values[row] for name, values in fixed.items()},
            series_summaries=[
                Summary(series_summary=text, value=columns[heading][row])
                for text, heading in [*asked, *of_patterns]
                if heading in columns
            ],
            attributes=[
                Attribute(path=path, **value_fields(columns[heading][row]))
                for path, heading in headings.items()
                if heading in columns and columns[heading][row] is not None
            ],
        )
        for row in range(len(frame))
    ]
    return responses.Environments(
        environments=environments, total_count=frame.attrs["total_count"], warnings=frame.attrs["warnings"] or None
    )


@rpc(router, "rl-environment-attributes:list", "ListRLEnvAttributes")
def list_attributes(body: requests.ListAttributes, request: Request) -> responses.Attributes:
    """The attributes of one environment, as they were in an episode or as they are now."""
    values = body.client(request).list_rl_env_attributes(
        body.run, body.environment, episode=body.episode, filter=body.attr_filter.filter()
    )
    page = listed((((path, "value"), Attribute(path=path, **value_fields(values[path]))) for path in values), body)
    return responses.Attributes(attributes=page.leaves, directories=page.directories)


@rpc(router, "rl-environment-attributes:browse", "BrowseRLEnvAttributes")
def browse_attributes(body: requests.BrowseAttributes, request: Request) -> responses.Attributes:
    """One directory of an environment's attributes."""
    return list_attributes(body, request)
