"""A spool that the first release wrote for the run "sample" of the stored sample. Run this module to make it anew."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.store.released_formats import restore
from tests.support.first_release import first_release_environment
from tests.write.processes import command

FOLDER = Path(__file__).with_name("spool_0001")

_SCRIPT = """
    import math, sqlite3
    from metrana.write import link
    link.PATIENCE_SECS = 0.05
    run = metrana.init("sample", store=store, resume_strategy="allow")
    lock = sqlite3.connect(store, isolation_level=None)
    lock.execute("BEGIN IMMEDIATE")
    run.log_env_attributes("new", {"mass": 9.5}, episode=0)
    run.log_rl_environment_step("speed", [3, 4], 100, episode=None, env_step=[10, 12], env_id="long", timestamp=5)
    run.log_rl_environment_step({"a": [[0.1, -0.0]], "b": [[math.inf, 2]]}, rl_step=100, episode=0, env_id=["new"])
    run._secure()
    run.log_rl_episode("return", 7.5, 101, env_id="new")
    run.log("loss", 1.0, step=2)
    run.log_attributes("best", "so far")
    run.add_tags("late")
    run.close("failed")
"""


def run_first_release(script, store, **environment):
    with tempfile.TemporaryDirectory() as elsewhere:
        variables = {**first_release_environment(), **environment}
        return subprocess.run(command(script, store), cwd=elsewhere, env=variables, check=True, capture_output=True)


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder:
        restore("0001", path := str(Path(folder, "sample.db")))
        run_first_release(_SCRIPT, path, METRANA_SPOOL=str(FOLDER))
