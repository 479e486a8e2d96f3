"""The tools on the official SDK's server."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated

import sqlalchemy as sa

import metrana
from metrana.model.errors import MetranaError
from metrana.model.extras import needs_extra

with needs_extra("mcp"):
    from mcp.server.mcpserver import MCPServer
    from mcp.types import CallToolResult, TextContent, ToolAnnotations
    from pydantic import Field

from metrana.assistant.answers import NOTICE, Answer, as_json
from metrana.assistant.tools import TOOLS
from metrana.query import QueryClient
from metrana.read.reader import collecting_warnings

_TIMEOUT_SECS = 60  # after which assistants mostly give up
_INSTRUCTIONS = (
    "Reads reinforcement-learning runs. A run has environments, each with numbered episodes of steps. An RL step is "
    "one round of collecting and learning. To learn why a run broke, call diagnose, then follow a finding with "
    f"list_episodes and get_episode. Every answer lists what it has left_out. {NOTICE}"
)
_READ_ONLY = ToolAnnotations(read_only_hint=True, destructive_hint=False, idempotent_hint=True, open_world_hint=False)
_PROJECT = inspect.Parameter(
    "project",
    inspect.Parameter.KEYWORD_ONLY,
    default=None,
    annotation=Annotated[str | None, Field(description="Another project than the usual one")],
)


def create_server(store: str | None, *, workspace_name: str, project_name: str) -> MCPServer:
    """The store is opened at the first call that finds it, so the server may start before any training."""
    client = functools.cache(
        lambda: QueryClient(store, workspace_name=workspace_name, project_name=project_name, timeout_secs=_TIMEOUT_SECS)
    )
    server = MCPServer("metrana", instructions=_INSTRUCTIONS, version=metrana.__version__, log_level="WARNING")
    for tool in TOOLS:
        server.add_tool(_answering(tool, client), tool.__name__, None, inspect.getdoc(tool), _READ_ONLY)
    return server


def _answering(tool: Callable[..., Answer], client: Callable[[], QueryClient]) -> Callable[..., CallToolResult]:
    """The tool with a `project` in place of its client."""

    def call(project: str | None = None, **arguments: object) -> CallToolResult:
        with collecting_warnings() as warnings:
            try:
                data, left_out = tool(client().scoped(project_name=project), **arguments)
            except (MetranaError, OSError, sa.exc.DBAPIError) as error:
                data, left_out = {"error": str(error)}, ()  # as data, since it may quote logged names
        if warnings:
            data = {"warnings": list(dict.fromkeys(map(str, warnings))), **data}
        return CallToolResult(content=[TextContent(text=as_json(Answer(data, left_out)))], is_error="error" in data)

    _, *parameters = inspect.signature(tool).parameters.values()
    call.__dict__["__signature__"] = inspect.Signature([*parameters, _PROJECT], return_annotation=CallToolResult)
    call.__name__ = tool.__name__
    return call
