"""Workers and ranks. Each process that steps an environment leaves its returns in a file."""

import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import wandb
from coins import Coins, episode


def work(seed):
    env = Coins(seed)
    for _ in range(50):
        episode(env)
    Path(f"{seed}.json").write_text(json.dumps(env.scores))


def work_and_write(seed):
    from tensorboardX import SummaryWriter

    work(seed)
    with SummaryWriter(f"runs/{seed}") as writer:
        writer.add_scalar("loss", seed, 1000)


def in_child(method, target, seed):
    child = multiprocessing.get_context(method).Process(target=target, args=(seed,))
    child.start()
    child.join()
    assert child.exitcode == 0


if __name__ == "__main__" and "RANK" in os.environ:
    rank = int(os.environ["RANK"])
    wandb.init(name="ranks", mode="disabled" if rank else "online")
    work(10 + rank)
elif __name__ == "__main__":
    in_child("fork", work, 0)
    wandb.init(name="learner")
    in_child("fork", work, 1)
    in_child("spawn", work_and_write, 2)
    wandb.log({"loss": float("nan")}, step=1000)
    wandb.finish()
    ranks = [subprocess.Popen([sys.executable, __file__], env={**os.environ, "RANK": rank}) for rank in "10"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    print(json.dumps({path.stem: json.loads(path.read_text()) for path in Path().glob("*.json")}))
