import copy
import io
import os
import pickle
import subprocess
import sys
import warnings
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import metrana
from metrana import MetranaWarning
from metrana.integrations import wandb
from metrana.query import QueryClient
from tests.integrations.scripts.reading import attributes, curves, line, statuses

pytestmark = pytest.mark.filterwarnings("error::metrana.MetranaWarning")


def train(steps, value, **arguments):
    with wandb.init(**arguments) as run:
        for step in steps:
            wandb.log({"loss": value, "kl": value}, step=step)
    return run


def test_the_arguments_of_init_describe_the_run():
    config = Namespace(lr=0.1, folder="/tmp")
    run = wandb.init("team", "walk", name="a", group="ppo", notes="why", config=config, config_exclude_keys=["folder"])
    run.tags += ("late",)
    assert (run.project, run.entity, wandb.config.lr, wandb.run) == ("walk", "team", 0.1, run)
    wandb.finish(exit_code=1)
    stored = attributes("a", "", project_name="walk")
    assert attributes("a", "config/", project_name="walk") == {"lr": 0.1}
    assert [stored[f"sys/{key}"] for key in ("experiment", "description", "tags")] == ["ppo", "why", {"late"}]
    assert (stored["sys/status"], stored["wandb/id"], wandb.run) == ("failed", run.id, None)
    with pytest.raises(wandb.Error, match=r"wandb\.init"):
        wandb.log({"loss": 1})


def test_settings_and_variables_stand_in_for_arguments(monkeypatch):
    monkeypatch.setenv("WANDB_NAME", "from-variable")
    monkeypatch.setenv("WANDB_TAGS", "a,b")
    with wandb.init(settings=wandb.Settings(run_id="given", start_method="thread")) as run:
        assert (run.name, run.id, run.tags) == ("from-variable", "given", ("a", "b"))


def test_a_name_that_is_taken_gives_another_run():
    train([0, 1], 1, name="a", id="same")
    train([0], 2, name="a", id="same")
    assert (curves("a")["loss"], curves("a-2")["loss"]) == (line([0, 1], 1), line([0], 2))


def test_reinit():
    first = wandb.init(name="a")
    assert wandb.init(name="ignored") is first
    beside = wandb.init(name="b", reinit="create_new")
    beside.log({"loss": 2})
    wandb.log({"loss": 1})
    with pytest.raises(KeyError), wandb.init(name="c", reinit=True):
        raise KeyError
    assert statuses() == {"a": "finished", "b": "finished", "c": "failed"}
    assert (curves("a"), curves("b")) == ({"loss": {0: 1}}, {"loss": {0: 2}})


@pytest.mark.parametrize("arguments", [{"mode": "disabled"}, {}])
def test_a_disabled_run_works_and_stores_nothing(arguments, monkeypatch):
    monkeypatch.setenv("METRANA_DISABLED", "0" if arguments else "1")
    with wandb.init(config={"lr": 0.1}, id="a", resume="must", **arguments) as run:
        wandb.log({"loss": 1, "image": wandb.Image(np.zeros((4, 4)))})
        wandb.save("model.pt")
        assert (run.disabled, run.config.lr, run.summary["loss"], run.step) == (True, 0.1, 1, 1)
    assert os.listdir() == []


def test_a_resumed_run_is_found_by_its_id_and_goes_on(store, monkeypatch):
    monkeypatch.setenv("METRANA_URL", store)
    with wandb.init(name="a", id="key", resume="allow", config={"net": {"layers": [8, 8]}}) as first:
        wandb.define_metric("loss", summary="max,mean")
        wandb.log({"loss": 5}, step=7)
        first.summary["best"] = 3
    with pytest.raises(wandb.Error, match="has the id"):
        wandb.init(id="key", resume="never")
    with pytest.raises(wandb.Error, match="no run with the id"):
        wandb.init(id="other", resume="must")
    with wandb.init(id="key", resume="must") as run:
        assert (first.resumed, run.resumed, run.name, run.step) == (False, True, "a", 8)
        assert (run.config.net, run.summary["best"]) == ({"layers": [8, 8]}, 3)
        wandb.define_metric("loss", summary="max,mean")
        wandb.log({"loss": 1})
    assert curves("a") == {"loss": {7: 5, 8: 1}}
    assert attributes("a", "summary/") == {"best": 3, "loss/max": 5, "loss/mean": 3}


def test_resuming_in_an_offline_folder(monkeypatch):
    monkeypatch.setenv("METRANA_OFFLINE", "outbox")
    train(range(10), 1, id="key", name="a", resume="allow")
    assert train(range(5, 8), 2, id="key", resume="must").starting_step == 10
    monkeypatch.delenv("METRANA_OFFLINE")
    metrana.sync(folder="outbox")
    assert curves("key")["loss"] == line(range(5), 1) | line(range(5, 8), 2)


def test_auto_resumes_only_a_run_that_did_not_finish():
    wandb.init(name="a", resume="auto").finish(exit_code=1)
    assert [train([], 0, name="a", resume="auto").name for _ in range(2)] == ["a", "a-2"]


@pytest.mark.parametrize(("start", "kept"), [(60, range(60)), (0, []), (100, range(100))])
def test_a_job_that_resumes_from_a_checkpoint_sets_the_later_steps_aside(start, kept):
    train(range(100), 1, id="a")
    with wandb.init(id="a", resume="allow"):
        for step in range(start, start + 5):
            wandb.log({"loss": 2, "kl": 2}, step=step)
    expected = line(kept, 1) | line(range(start, start + 5), 2)
    assert curves("a") == {"loss": expected, "kl": expected}
    assert attributes("a", "summary/") == {"loss": 2, "kl": 2}
    assert start == 100 or curves("a.rewound-1")["loss"] == line(range(start, 100), 1)
    assert wandb.init(id="a", resume="must").step == start + 5


def test_a_step_metric_that_goes_back_at_a_resume_does_so_too():
    for value, steps in ((1, range(10, 110, 10)), (2, [60, 70])):
        run = wandb.init(id="a", resume="allow", config={"lr": 0.1}, tags=["t"])
        wandb.define_metric("*", step_metric="global_step")
        for step in steps:
            wandb.log({"loss": value, "global_step": step}, step=run.step + 1)
        run.metrana_run.close()  # as the end of the process does, with the last row still open
    assert curves("a")["loss"] == line(range(10, 60, 10), 1) | line([60, 70], 2)
    assert (attributes("a", "config/"), attributes("a", "sys/")["tags"]) == ({"lr": 0.1}, {"t"})


def test_a_second_evaluation_does_not_cut_the_training_short():
    train(range(100), 1, id="a")
    for value in (1, 2):
        with wandb.init(id="a", resume="must"):
            wandb.define_metric("score", step_metric="checkpoint")
            for checkpoint in (20, 40):
                wandb.log({"score": value, "checkpoint": checkpoint})
    stored = curves("a")
    assert (stored["loss"], stored["score"]) == (line(range(100), 1), line([20, 40], 1))
    assert stored["score{attempt=2}"] == line([20, 40], 2)


def test_resume_from_and_fork_from():
    train(range(10), 1, id="a")
    with wandb.init(fork_from="a?_step=3", name="fork") as fork:
        wandb.log({"loss": 2})
    with wandb.init(resume_from="a?_step=5"):
        wandb.log({"loss": 3})
    assert curves("fork")["loss"] == line(range(4), 1) | {4: 2}
    assert curves("a")["loss"] == line(range(6), 1) | {6: 3}
    assert [attributes(name, "summary/") for name in ("fork", "a")] == [{"loss": 2}, {"loss": 3}]
    assert (attributes("fork", "wandb/")["id"], fork.resumed) == (fork.id, False)


def test_a_run_with_other_steps_is_not_cut_at_a_step_of_log():
    with wandb.init(id="a") as run:
        run.metrana_run.log_rl_episode("episode_reward", 1.0, rl_step=50)
        wandb.log({"loss": 1}, step=9)
    with pytest.warns(MetranaWarning, match="starts empty"):
        assert wandb.init(fork_from="a?_step=3").step == 0


def test_a_fractional_step_metric_never_shares_a_curve_with_whole_steps():
    with wandb.init(name="a"), pytest.warns(MetranaWarning, match="'epoch' is 10.5"):
        wandb.define_metric("loss", step_metric="epoch")
        for epoch in (10, 10.5, 11):
            wandb.log({"loss": epoch, "epoch": epoch})
    assert curves("a") == {"epoch": {0: 10, 1: 10.5, 2: 11}, "loss": {10: 10}, "loss{axis=_step}": {1: 10.5, 2: 11}}


def test_what_cannot_be_stored_warns_once_and_the_rest_is_kept():
    endless = {}
    endless.update(a=endless, b=endless)
    bad = {"object": object(), "audio": wandb.Audio([0.0]), "chart": wandb.plot.line(None), "x" * 600: 1, "": 1}
    bad |= {"image": wandb.Image("absent.png"), "video": wandb.Video(np.zeros(3)), "endless": endless}
    with warnings.catch_warnings(record=True) as caught, wandb.init(name="a"):
        warnings.simplefilter("always")
        for step in range(3):
            wandb.log({**bad, "none": None, "loss": np.float32(step), "std": np.array([1, 2])})
            wandb.save("model.pt")
            wandb.log_artifact(wandb.Artifact("model", type="model")).wait()
    assert curves("a") == {"loss": {0: 0, 1: 1, 2: 2}, "std/0": line(range(3), 1), "std/1": line(range(3), 2)}
    assert attributes("a", "summary/")["loss"] == 2
    assert len(caught) == len(bad) + 3  # the long name is also left out of the summary
    assert sum("nothing was kept" in str(one.message) for one in caught) == 4


def test_calls_that_must_return_data_raise():
    with wandb.init() as run:
        for call in (wandb.restore, wandb.use_artifact, run.use_model, wandb.Api, wandb.sweep):
            with pytest.raises(wandb.Error, match="metrana keeps no files"):
                call("model")


def test_media_tables_and_histograms_are_stored_as_they_were_when_logged():
    from PIL import Image

    frames, values, table = np.zeros((2, 6, 3, 16, 32), np.uint8), np.arange(100.0), wandb.Table(["q", "a"])
    table.add_data("1,2", 3)
    Image.new("RGB", (16, 16)).save(gif := io.BytesIO(), "GIF")
    with wandb.init(name="a"):
        wandb.define_metric("*", step_metric="x")
        media = {"video": wandb.Video(frames, fps=10, format="mp4"), "gif": wandb.Video(gif), "table": table}
        media |= {"images": [wandb.Image(np.ones((3, 8, 8)), caption="white")], "phase": "warm-up"}
        binned = wandb.Histogram(np_histogram=np.histogram(values, 4))
        wandb.log({**media, "weights": wandb.Histogram(values), "binned": binned, "long": values}, commit=False)
        values[:], table.data[0][1] = 0, 4
        wandb.log({"x": 70})
    client = QueryClient()
    episode = client.fetch_episode("a", "media", 70)
    assert episode.texts == {"table": 'q,a\n"1,2",3\n', "images/0": "white", "phase": "warm-up"}
    assert {name: one.frames for name, one in episode.videos.items()} == {"video": 6, "gif": 1, "images/0": 1}
    assert episode.videos["video"].fps == 10
    for name in ("weights", "binned", "long"):
        assert client.fetch_histograms("a", name).loc[70, ["count", "max"]].tolist() == [100, 99]


def test_media_and_bookkeeping_are_in_no_count_or_pattern():
    with wandb.init(name="a") as run:
        run.metrana_run.log_rl_episode("episode_reward", [1, 2], rl_step=0, env_id=["x", "y"])
        for step in (10, 20):
            wandb.log({"loss": 1, "phase": f"at {step}"}, step=step)
    client = QueryClient()
    assert client.get_rl_info("a").environments_count == 2
    assert client.fetch_float_series("a", "*").to_dict() == {"loss": {("a", 10): 1, ("a", 20): 1}}
    assert client.list_metric_definitions("a", prefixes="system/") == []


def test_a_warning_points_at_the_scripts_line():
    with wandb.init(name="a"), pytest.warns(MetranaWarning, match="nothing was kept") as caught:
        wandb.save("model.pt")
    assert caught[0].filename == __file__


def test_the_error_that_ends_a_run_is_kept_but_not_that_of_an_earlier_try():
    try:
        with wandb.init(name="a"):
            raise MemoryError
    except MemoryError:
        wandb.init(name="b").finish(1)
    assert [QueryClient().fetch_events(run)["kind"].tolist() for run in "ab"] == [["out_of_memory"], []]


def test_threads_copies_and_pickles_share_the_run():
    with wandb.init(name="a", config={"lr": 0.1}) as run:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda value: wandb.log({"loss": value}), range(200)))
        assert copy.deepcopy(wandb.config).lr == 0.1
        (worker := pickle.loads(pickle.dumps(run))).log({"other": 1})
        worker.finish()
        wandb.log({"loss": 200})
    assert sorted(curves("a")["loss"].values()) == list(range(201))
    assert curves("a")["other"] == {200: 1}


@pytest.mark.slow
def test_a_script_that_dies_keeps_its_open_row_and_needs_no_heavy_import():
    script = """
import sys
from metrana.integrations import wandb
from metrana.integrations.wandb.sdk.lib.runid import generate_id
wandb.init(name="a", id=generate_id())
wandb.define_metric("loss", step_metric="x")
wandb.log({"loss": 1, "x": 5}, step=0)
sys.exit("heavy") if {"torch", "pandas", "wandb"} & set(sys.modules) else 1 / 0
"""
    assert "ZeroDivisionError" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert (curves("a"), statuses()) == ({"loss": {5: 1}, "x": {0: 5}}, {"a": "failed"})


@pytest.mark.parametrize(
    ("returns", "kl"),
    [
        ("charts/episodic_return", "losses/approx_kl"),  # CleanRL
        ("rollout/ep_rew_mean", "train/approx_kl"),  # Stable-Baselines3
        ("rewards/step", "info/kl"),  # rl_games
        ("critic/score/mean", "actor/ppo_kl"),  # verl
        ("environment/episode_return", "losses/approx_kl"),  # PufferLib
    ],
)
def test_diagnose_names_the_cause_in_the_scripts_own_steps(returns, kl):
    rng = np.random.default_rng(0)
    with wandb.init(name="a"):
        wandb.define_metric("*", step_metric="global_step")
        for update in range(200):
            level, divergence = (min(update, 60), 0.01) if update < 120 else (5, 2.0)
            values = {returns: level + rng.normal(), kl: divergence * rng.uniform(0.8, 1.2)}
            wandb.log({**values, "global_step": 1000 * update})
    finding = QueryClient().diagnose("a").findings.iloc[0]
    assert finding[["check", "severity", "subject"]].tolist() == ["unstable_updates", "fault", kl]
    assert finding["from_rl_step"] == 120_000
    assert "The return fell" in finding["text"]
