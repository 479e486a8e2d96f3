"""The `metrana` command. Commands import what they need when they run, so that `--help` answers at once."""

import warnings

import click
import sqlalchemy as sa

import metrana
from metrana.cli import diagnosing, explaining, launching, managing, moving, reading, team
from metrana.cli.assisting import mcp
from metrana.cli.replay_command import replay
from metrana.cli.terminal import harmless_lines
from metrana.cli.watching import watch
from metrana.model.errors import MetranaError, MetranaWarning, worded_for

__all__ = ["main"]


class _Metrana(click.Group):
    """Reports expected failures and warnings as plain messages."""

    def invoke(self, ctx: click.Context) -> object:
        with warnings.catch_warnings():
            warnings.simplefilter("default", MetranaWarning)
            warnings.showwarning = _show_warning
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise  # click ends quietly, as `| head` expects
            except (MetranaError, OSError, UnicodeError) as error:
                raise click.ClickException(harmless_lines(worded_for("shell", error))) from error
            except sa.exc.DBAPIError as error:
                raise click.ClickException(harmless_lines(f"the database failed: {error.orig}")) from error

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    text = message if isinstance(message, str) else worded_for("shell", message)
    click.echo(f"Warning: {harmless_lines(text)}", err=True)


@click.group(
    "metrana",
    cls=_Metrana,
    commands=[
        launching.run,
        *reading.COMMANDS,
        replay,
        diagnosing.diagnose,
        *explaining.COMMANDS,
        watch,
        reading.report,
        mcp,
        *managing.COMMANDS,
        *moving.COMMANDS,
        *team.COMMANDS,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(metrana.__version__, message="metrana %(version)s")
def main() -> None:
    """Every step of every RL environment, in a database you own.

    To look around without training anything: metrana demo && metrana ui
    """
