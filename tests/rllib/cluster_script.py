"""Trains on a two-node cluster whose head has no CPUs, so that runners and trials land on the other node.

Arguments: a SQLite store, a Postgres store and a folder. Writes there, in seen.json, where each process ran.
"""

import json
import os
import sys
from pathlib import Path

from tests.support.ray_session import prepare_ray_workers

# isort: split
import psutil
import ray
from ray import tune
from ray.cluster_utils import Cluster

from metrana.rllib.callback import RLlibCallback
from tests.rllib.configs import built, recording, save, tiny, train
from tests.rllib.oracle import sampled_steps


def whereabouts(_=None):
    files = [os.path.basename(file.path) for file in psutil.Process().open_files()]
    return {"node": ray.get_runtime_context().get_node_id(), "has_the_file": "metrana.db" in files}


class ReportWhereabouts(RLlibCallback):
    def on_train_result(self, *, result, **kwargs):
        result["whereabouts"] = whereabouts()


@ray.remote(num_cpus=1)
def train_and_go_back(config, folder):
    """Three iterations, then two more from a checkpoint of the first, in an algorithm that is away from the store."""
    with built(config) as algorithm:
        results = train(algorithm, 1)
        checkpoint = save(algorithm, folder)
        rewound = train(algorithm, 2)
        algorithm.restore(checkpoint)
        results += train(algorithm, 2)
        return {**whereabouts(), "kept": sampled_steps(results), "rewound": sampled_steps(rewound)}


def diary(folder, name):
    (folder / name).mkdir()
    return folder / name


def main(sqlite_store, postgres_store, folder):
    prepare_ray_workers()
    memory = {"object_store_memory": 100 * 2**20}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **memory})
    try:
        cluster.add_node(num_cpus=2, **memory)
        ray.init(address=cluster.address)
        seen = {"driver": whereabouts()}
        for name, store in (("sqlite", sqlite_store), ("postgres", postgres_store)):
            with built(tiny(recording(store, strict=True), diary(folder, name), runners=1)) as algorithm:
                train(algorithm, 2)
                (seen[name],) = algorithm.env_runner_group.foreach_env_runner(whereabouts, local_env_runner=False)
                seen[name]["actors"] = [
                    a["ActorClassName"] for a in ray.state.actors().values() if a["State"] == "ALIVE"
                ]

        callbacks = [recording(sqlite_store, run_name="tuned", strict=True), ReportWhereabouts]
        config = tiny(callbacks, diary(folder, "trial")).to_dict()
        stop = {"training_iteration": 2}
        (trial,) = tune.run("PPO", config=config, stop=stop, storage_path=str(folder / "tune"), verbose=0).trials
        seen["trial"] = {**trial.last_result["whereabouts"], "run": f"tuned-{trial}"}
        config = tiny(recording(sqlite_store, run_name="back", strict=True))
        seen["back"] = ray.get(train_and_go_back.remote(config, folder / "checkpoint"))
        (folder / "seen.json").write_text(json.dumps(seen))
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
