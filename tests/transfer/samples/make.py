"""Makes a sample of what a release exports: `PYTHONPATH=RELEASE python make.py LOGS`, from an empty folder.

LOGS is the folder that `test_earlier_releases.write_logs` fills. The sample, `<version>.zip`, holds exports:
`logged` and `traced`, of runs that were logged, and `imported`, of the runs that the release made of those logs.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import metrana
from metrana.transfer import export_runs, import_path

os.environ["METRANA_PROVENANCE"] = "0"  # it would name this machine
with metrana.init("old", store="logged.db", tags=["first"], config={"lr": 0.1}) as run:
    for episode in range(3):
        run.log_env_attributes("b", {"map": f"m{episode}"}, episode=episode)
        steps = [[episode, 0.5], [-0.25, float("inf")]]
        run.log_rl_environment_step("reward", steps, episode, episode=episode, env_id=["a", "b"])
        run.log_rl_episode("ret", [episode, -episode], episode, episode=episode, env_id=["a", "b"])
        run.log("loss", 1 / (episode + 1), step=episode)
metrana.init("old", store="logged.db", resume_strategy="allow", rewind_to_rl_step=1).close()
export_runs("old", "sample/logged", store="logged.db")
with metrana.init("traced", store="logged.db") as run:  # since 0.3
    seen = {"observation": [[[1, 2, 3]], [[4, 5, 6]]]}
    run.log_rollout([[1.0], [2.0]], [[False], [True]], rl_step=0, time_axis=0, traces=seen)
    run.log_histogram("weights", [1.0, 2.5, float("nan")], step=0)
    run.log_event("checkpoint", "model.pt")
export_runs("traced", "sample/traced", store="logged.db")

logs = Path(sys.argv[1]).resolve()
for path in sorted(logs.iterdir()):
    import_path(path, store="imported.db")
export_runs(None, "sample/imported", store="imported.db")
Path("sample/logs.json").write_text(json.dumps(str(logs)))
shutil.make_archive(metrana.__version__, "zip", "sample")
