"""Run with the first release: `make_first_release.py STORE EXPORT [LOGS...]` logs a run, exports it, and imports logs.

`first_release.parquet` beside this file is such an export.
"""

import sys
import warnings

import metrana
from metrana.transfer import export_runs, import_path

assert metrana.__version__ == "0.1.0"
warnings.simplefilter("ignore")
store, export, *logs = sys.argv[1:]

with metrana.init("old", store=store, tags=["first"], config={"lr": 0.1}) as run:
    for episode in range(3):
        run.log_env_attributes("b", {"map": f"m{episode}"}, episode=episode)
        steps = [[episode, 0.5], [-0.25, float("inf")]]
        run.log_rl_environment_step("reward", steps, episode, episode=episode, env_id=["a", "b"])
        run.log_rl_episode("ret", [episode, -episode], episode, episode=episode, env_id=["a", "b"])
        run.log("loss", 1 / (episode + 1), step=episode)
metrana.init("old", store=store, resume_strategy="allow", rewind_to_rl_step=1).close()
export_runs("old", export, store=store)

for path in logs:
    import_path(path, store=store)
