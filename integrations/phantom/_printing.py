"""Showing on the terminal what is being stored."""

from metrana.model.series import Scale, SeriesIdentity
from metrana.recording import Recorder


def print_stored(recorder: Recorder, env_id: str, *, steps: bool) -> None:
    """Print what this environment's latest step has stored: a line for the step if wanted, and one for the episode."""
    recorder.collect()
    echo, lines = recorder.backlog.echo or [], dict[str, list[str]]()
    while echo:
        episode, env_step, channel, value = echo.pop(0)
        if env_step is None or steps:
            name = channel.episode_name if env_step is None else channel.name
            heading = f"{env_id} episode {episode}{'' if env_step is None else f' step {env_step}'}"
            key = SeriesIdentity.of(name, Scale.EPISODE, channel.labels or {}).key
            lines.setdefault(heading, []).append(f"{key}={float(value):g}")
    for heading, points in lines.items():
        print(f"{heading}: {'  '.join(points)}")
