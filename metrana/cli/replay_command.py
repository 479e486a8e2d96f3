"""`metrana replay`."""

import contextlib
import json
from pathlib import Path
from typing import Any

import click

from metrana.cli import options
from metrana.cli.terminal import harmless_lines
from metrana.model.extras import needs_extra


def _keywords(context: click.Context, parameter: click.Parameter, text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(keywords := json.loads(text), dict):
            return keywords
    raise click.BadParameter("""it must be a JSON object, such as '{"g": 9.81}'""")


@click.command()
@click.argument("run")
@click.argument("environment")
@click.argument("episode", type=options.COUNT)
@click.option("--env", "env_id", metavar="ID", help="What gymnasium.make takes: CartPole-v1, or my_module:Maze-v0.")
@click.option("--env-kwargs", metavar="JSON", default="{}", callback=_keywords, help="Its further arguments.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="[default: episode-EPISODE.mp4]")
@click.option("--fps", type=float, help="[default: the environment's own]")
@click.option("--evaluation/--training", default=None, help="Which episode, if both have this number.")
@options.scope
def replay(
    run: str,
    environment: str,
    episode: int,
    env_id: str | None,
    env_kwargs: dict[str, Any],
    output: Path | None,
    fps: float | None,
    evaluation: bool | None,
    store: str | None,
    **scope: Any,
) -> None:
    """Play an episode's recorded actions again, and save the video.

    It stops, naming the step, if a reward differs from the stored one.

    \b
    metrana replay ppo-1 env-3 17 --env CartPole-v1 -o worst.mp4
    """
    from metrana.query import QueryClient

    with QueryClient(store, **scope) as client:
        fetched = client.fetch_episode(run, environment, episode, evaluation=evaluation)
    if env_id is None:  # an id can import a module, so it is never taken from the store
        recorded = (fetched.reset_state or {}).get("env_id")
        hint = f" The episode says that it ran in {recorded!r:.100}." if recorded else ""
        raise click.UsageError(harmless_lines(f"name the environment to replay it in, with --env.{hint}"))
    with needs_extra("gymnasium"):
        import gymnasium
    try:
        with gymnasium.make(env_id, **{**env_kwargs, "render_mode": "rgb_array"}) as env:
            video = fetched.replay(env, output := output or Path(f"episode-{episode}.mp4"), fps=fps)
    except (gymnasium.error.Error, ModuleNotFoundError, TypeError) as error:
        raise click.ClickException(harmless_lines(f"cannot run {env_id!r}: {error}")) from error
    click.echo(f"Saved {video.frames} frames to {output}.")
