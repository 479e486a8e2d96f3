import random
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest

import metrana
from metrana import MetranaWarning
from metrana.integrations import wandb
from metrana.integrations.tensorboard import SummaryWriter
from metrana.query import QueryClient
from metrana.transfer import import_path
from tests.integrations.scripts.reading import attributes, curves, line, statuses

pytestmark = pytest.mark.filterwarnings("error::metrana.MetranaWarning")


def train(folder, steps, value, tags=("loss", "kl"), **arguments):
    with SummaryWriter(logdir=folder, **arguments) as writer:
        for step in steps:
            for tag in tags:
                writer.add_scalar(tag, value, step)


def shown_by_tensorboard(folder):
    """The mean at each step of what TensorBoard reads from a folder, which honours `purge_step`."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events, points = EventAccumulator(folder, {"scalars": 0}).Reload(), defaultdict(lambda: defaultdict(list))
    for tag in events.Tags()["scalars"]:
        for event in events.Scalars(tag):
            points[tag][event.step].append(event.value)
    return {tag: {step: statistics.mean(values) for step, values in one.items()} for tag, one in points.items()}


@pytest.mark.slow
@pytest.mark.parametrize("library", ["logdir", pytest.param("log_dir", marks=pytest.mark.training)])
@pytest.mark.parametrize("seed", range(3))
def test_the_run_holds_what_the_event_files_do(library, seed):
    if library == "log_dir":
        pytest.importorskip("torch")
    rng, step, purge_step = random.Random(seed), 0, None
    for job in range(3):
        with SummaryWriter(**{library: "runs/a"}, purge_step=purge_step, filename_suffix=f".{job}") as writer:
            assert type(writer.file_writer).__module__.startswith("torch" if library == "log_dir" else "tensorboardX")
            for _ in range(80):
                step += rng.choice([0, 1, 16])
                value = rng.choice([float, np.float32, lambda one: np.array([one])])(rng.randrange(100) / 4)
                tag = rng.choice(["charts/episodic_return", "losses/kl", "lr"])
                writer.add_scalar(tag, value, np.int64(step), display_name="")
        step = purge_step = rng.randrange(step // 2, step)
    assert curves("a") == {tag: pytest.approx(one) for tag, one in shown_by_tensorboard("runs/a").items()}
    assert statuses()["a"] == "finished"


@pytest.mark.parametrize(
    ("steps", "kept"),
    [(range(600, 700, 10), range(10, 600, 10)), (range(13, 50, 10), []), (range(1010, 1050, 10), range(10, 1010, 10))],
    ids=["from a checkpoint", "from scratch", "from the end"],
)
def test_a_restart_without_purge_step(steps, kept, store, monkeypatch):
    monkeypatch.setenv("METRANA_URL", store)
    for value, its_steps in ((1, range(10, 1010, 10)), (2, steps)):
        with SummaryWriter(logdir="runs/a") as writer:
            writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n|seed|{value}|\n|env|Hopper-v4|")
            writer.add_scalar("parameters", value, 0)
            for step in its_steps:
                writer.add_scalars("train", {"loss": value, "kl": value}, step)
    expected = line(kept, 1) | line(steps, 2)
    assert curves("a") == {"parameters": {0: 2}, "train/loss": expected, "train/kl": expected}
    assert attributes("a", "config/") == {"seed": 2, "env": "Hopper-v4"}


def test_at_a_restart_a_curve_with_other_steps_stays_apart():
    for value, epochs in ((1, range(1, 11)), (2, range(6, 9))):
        with SummaryWriter(logdir="runs/a") as writer:
            for epoch in epochs:
                writer.add_scalar("rewards/iter", value, epoch)
                writer.add_scalars("by_frame", {"loss": value, "kl": value}, 1000 * epoch)
    stored = curves("a")
    assert stored["by_frame/kl"] == line(range(1000, 6000, 1000), 1) | line([6000, 7000, 8000], 2)
    assert (stored["rewards/iter"], stored["rewards/iter{attempt=2}"]) == (line(range(1, 11), 1), line([6, 7, 8], 2))


def test_steps_that_start_over_within_a_job_and_steps_that_come_late():
    with SummaryWriter(logdir="runs/a") as writer:
        for value, steps in ((1, [10, 20, 40, 30, 50]), (2, [10, 20])):
            for step in steps:
                writer.add_scalar("loss", value, step)
        for value in range(3):
            writer.add_scalar("no_step", value)
        with writer.use_metadata(global_step=7):
            writer.add_scalar("in_block", 1)
    expected = {"loss": line(range(10, 60, 10), 1), "loss{attempt=2}": line([10, 20], 2)}
    assert curves("a") == {**expected, "no_step": {0: 0, 1: 1, 2: 2}, "in_block": {7: 1}}


def test_steps_that_start_over_in_every_episode_lose_nothing_and_make_few_series():
    train("runs/a", [0, 1, 2] * 50, 1, tags=["speed"])
    assert (len(curves("a")), sum(map(len, curves("a").values()))) == (21, 150)


def test_an_exception_fails_the_run_and_its_folder_can_still_be_imported():
    with pytest.raises(KeyError), SummaryWriter(logdir="runs/a") as writer:
        writer.add_scalar("loss", 1, 5)
        raise KeyError
    import_path("runs", store="imported.db")
    assert (statuses(), curves("a", store="imported.db")) == ({"a": "failed"}, curves("a"))


def test_folders_of_one_name_are_different_runs():
    train("ppo/seed1", [0, 1], 1)
    train("dqn/seed1", [0], 2)
    shutil.copytree("ppo/seed1", "copy/seed1")
    train("copy/seed1", [0], 3)
    shutil.rmtree("ppo")
    train("ppo/seed1", [0], 4)
    stored = [curves(name)["loss"] for name in ("seed1", "seed1-2", "seed1-3", "seed1-4")]
    assert stored == [line([0, 1], 1), {0: 2}, {0: 3}, {0: 4}]


@pytest.mark.slow
def test_a_second_live_job_in_a_folder_gets_its_own_run():
    script = "from metrana.integrations.tensorboard import *\nSummaryWriter('runs/a').add_scalar('loss', 2, 0)"
    with SummaryWriter(logdir="runs/a") as writer:
        writer.add_scalar("loss", 1, 5)
        subprocess.run([sys.executable, "-c", script], check=True)
        writer.add_scalar("loss", 1, 6)
    assert (curves("a"), curves("a-2")) == ({"loss": line([5, 6], 1)}, {"loss": {0: 2}})


def test_writers_join_each_init_and_never_overwrite_each_other():
    early, evaluation = SummaryWriter(logdir="logs/ppo"), SummaryWriter(logdir="logs/eval")
    early.add_text("note", "before any run")
    with wandb.init(name="a"):
        evaluation.add_scalar("loss", 1, 0)
        early.add_scalar("loss", 2, 0)
        train("other/ppo", [0], 3, tags=["loss"])
        train("third/ppo", [0], 4, tags=["loss"])
        wandb.log({"loss": 5})
    with metrana.init("b"):
        early.add_scalar("loss", 6, 1)
    names = ("eval/loss", "loss", "ppo/loss", "third/ppo/loss", "loss{source=wandb}")
    assert curves("a") == {name: {0: value} for value, name in enumerate(names, 1)}
    assert (curves("b"), attributes("a", "text/")) == ({"loss": {1: 6}}, {"note": "before any run"})
    assert set(statuses()) == {"a", "b"}


def test_sync_tensorboard_hears_the_librarys_own_writer_only_while_it_is_asked_to():
    import tensorboardX

    with tensorboardX.SummaryWriter("runs/x") as writer:
        with wandb.init(name="a", sync_tensorboard=True):
            writer.add_scalar("loss", 1, 5)
            writer.add_hparams({"lr": 0.1}, {"score": 3})
            train("runs/x", [6], 1, tags=["loss"])
        writer.add_scalar("loss", 2, 7)
        with wandb.init(name="b"):
            writer.add_scalar("loss", 3, 8)
    assert (curves("a"), curves("b"), set(statuses())) == ({"loss": line([5, 6], 1)}, {}, {"a", "b"})
    assert (attributes("a", "config/"), attributes("a", "summary/")) == ({"lr": 0.1}, {"score": 3})


def test_histograms_text_and_pictures():
    from matplotlib.figure import Figure

    with SummaryWriter("runs/a", write_to_disk=False) as writer:
        writer.add_histogram("weights", np.array([1.0, 3.0, np.nan]), 5)
        writer.add_histogram_raw("raw", 1, 3, 4, 8, 18, [0, 2, 1e20], [0, 2, 2], 5)
        writer.add_text("sample", "hello", 5)
        writer.add_image("image", np.ones((3, 8, 8)), 5)
        writer.add_images("images", np.zeros((3, 8, 8, 1), np.uint8), 5, dataformats="NHWC")
        writer.add_video("video", np.zeros((1, 7, 3, 8, 8)), 5)
        writer.add_figure("figure", Figure((1, 1)), 5)
    client = QueryClient()
    episode = client.fetch_episode("a", "media", 5)
    assert episode.texts == {"sample": "hello"}
    frames = {name: one.frames for name, one in episode.videos.items()}
    assert frames == {"image": 1, "images": 1, "video": 7, "figure": 1}
    assert client.fetch_histograms("a", "weights").loc[5, ["mean", "nan"]].tolist() == [2, 1]
    assert client.fetch_histograms("a", "raw").loc[5, ["count", "min", "max"]].tolist() == [4, 1, 3]


def test_bad_calls_and_a_store_that_cannot_be_opened_only_warn(monkeypatch, tmp_path):
    with SummaryWriter("runs/a", write_to_disk=False) as writer, pytest.warns(MetranaWarning) as caught:
        for step in range(3):
            writer.add_scalars("train", {"vector": [1, 2], "loss": 1}, step)
            writer.add_embedding(np.zeros((2, 2)))
    assert (len(caught), curves("a")) == (2, {"train/loss": line(range(3), 1)})
    monkeypatch.setenv("METRANA_URL", str(tmp_path))
    with pytest.warns(MetranaWarning) as caught:
        train("runs/b", range(3), 1)
    assert (len(caught), shown_by_tensorboard("runs/b")["loss"]) == (1, line(range(3), 1))
