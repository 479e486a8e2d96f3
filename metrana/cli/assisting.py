"""The command that an assistant starts."""

import click

from metrana.cli import options


@click.command()
@options.scope
def mcp(store: str | None, project_name: str, workspace_name: str) -> None:
    """Answer an assistant's questions about a store.

    It speaks the Model Context Protocol over standard input and output, and only reads.
    """
    from metrana.assistant.server import create_server

    create_server(store, workspace_name=workspace_name, project_name=project_name).run("stdio")
