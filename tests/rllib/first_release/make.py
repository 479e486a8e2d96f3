"""Makes checkpoint.zip. Run it with the first release on the path, from outside the checkout.

The archive has a PPO checkpoint after two iterations, and the other callback classes that a checkpoint can hold.
"""

import os
import runpy
import shutil
from pathlib import Path

HERE = Path(__file__).parent
FOLDER = Path("/tmp/metrana-sample")  # the store's path is pickled

if __name__ == "__main__":
    runpy.run_path(str(HERE.parents[2] / "examples" / "local_ray.py"))["keep_ray_local"]()
    import ray
    from ray.rllib.algorithms.ppo import PPOConfig

    import metrana
    from metrana.callbacks import MetranaCallback
    from metrana.integrations.phantom._training import recording_callbacks
    from metrana.metrics import SimpleEnvMetric
    from metrana.recording import RecordingOptions

    ray.init(num_cpus=1, include_dashboard=False)
    store, metrics = FOLDER / "metrana.db", {"angle": SimpleEnvMetric("state.2")}
    (FOLDER / "sample").mkdir(parents=True)
    os.chdir(FOLDER)
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    config.training(train_batch_size=64, minibatch_size=64, num_epochs=1).rl_module(model_config={"fcnet_hiddens": [4]})
    algorithm = config.callbacks(MetranaCallback.configure(store=store, run_name="old", metrics=metrics)).build_algo()
    for _ in range(2):
        algorithm.train()
    algorithm.save_to_path(FOLDER / "sample" / "checkpoint")
    algorithm.stop()
    with metrana.init("opened", store=store) as run:
        phantom = recording_callbacks(run, RecordingOptions(metrics, ["fee"]))
        (FOLDER / "sample" / "phantom_callback.pkl").write_bytes(ray.cloudpickle.dumps(phantom))
    shutil.copy(store, FOLDER / "sample")
    shutil.make_archive(str(HERE / "checkpoint"), "zip", FOLDER / "sample")
    shutil.rmtree(FOLDER)
