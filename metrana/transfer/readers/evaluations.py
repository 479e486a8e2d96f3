"""The `evaluations.npz` of Stable-Baselines3's EvalCallback: a row for each evaluation, a column for each episode."""

from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from metrana.model.limits import MAX_POSITION
from metrana.model.series import EVALUATION_LABEL, TOTAL_ENV_STEPS, Scale
from metrana.transfer.chunks import ABSENT, NO_TIME, Chunk, new_chunk
from metrana.transfer.import_job import Feed, Job
from metrana.transfer.problems import Place

_METRICS = {"results": "episode_reward", "ep_lengths": "episode_length", "successes": "is_success"}


def read(files: Sequence[Path], job: Job) -> None:
    def to_rl_steps(chunk: Chunk) -> Chunk:
        """Monitors count RL steps in episodes. An evaluation goes with the last that had ended by its time."""
        series = job.codebook.series_code(place, None, TOTAL_ENV_STEPS, Scale.ML_STEP)
        totals = job.target().stored(job.codebook, series, ABSENT)
        chunk["rl_step"] = np.append(0, totals["step"])[np.searchsorted(totals["value"], chunk["rl_step"], "right")]
        return chunk

    for path in files:
        place = Place(path, "evaluation")
        try:
            with np.load(path, allow_pickle=False) as arrays:
                steps, shape = arrays["timesteps"].astype(np.int64), arrays["results"].shape[:2]
                columns = {name: arrays[key].reshape(shape) for key, name in _METRICS.items() if key in arrays}
            columns["timesteps"] = steps.reshape(shape[0], 1).repeat(shape[1], axis=1)
            values = np.stack(list(columns.values()), axis=-1).astype(np.float64).ravel()
            if ((steps < 0) | (steps > MAX_POSITION)).any():
                raise ValueError("its timesteps are not from 0 to 2^53")
        except (KeyError, ValueError, TypeError, IndexError, EOFError, BadZipFile) as error:
            raise place.error(f"it is not a whole evaluations.npz of Stable-Baselines3: {error}") from error
        episode, which = np.divmod(np.arange(len(values)), len(columns))
        labels, row = ((EVALUATION_LABEL, "true"),), episode // max(shape[1], 1)
        series = np.array([job.codebook.series_code(place, None, name, Scale.EPISODE, labels) for name in columns])
        stream = {"series": series[which], "environment": job.codebook.environments.of("eval-0")}
        at = {"episode": episode, "rl_step": steps[row], "timestamp": NO_TIME, "line": row + 1}
        with Feed(job, place) as feed:
            feed.adjust = to_rl_steps if job.monitor_files() else feed.adjust
            feed.add(new_chunk(len(values), {**stream, **at, "value": values}))
        job.advance(path.stat().st_size)
