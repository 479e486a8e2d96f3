import pytest

from metrana import MetranaWarning
from metrana.transfer import Transferred, import_path
from tests.transfer.support import curve, env_points, refused, write


def events(folder, values, suffix="", tag="train/loss", **options):
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(folder), filename_suffix=suffix, **options) as writer:
        for step, value in values.items() if isinstance(values, dict) else values:
            writer.add_scalar(tag, value, step)
    return max(folder.iterdir())


def test_every_scalar_is_kept_beyond_the_readers_usual_sample(database, tmp_path):
    # TensorBoard's accumulator would keep 10,000.
    values = {step: step / 4 for step in range(10_100)}
    events(tmp_path / "run", values)
    import_path(tmp_path / "run", store=database)
    assert curve(database, "run", "train/loss") == values


def test_both_styles_of_torchs_writer_and_a_file_that_grows(store, tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(tmp_path / "run")) as writer:
        writer.add_scalar("old", 1.5, 7)
        writer.add_scalar("new", 0.1, 7, new_style=True, double_precision=True)
        writer.add_text("note", "not a scalar", 7)
        writer.flush()
        assert import_path(tmp_path / "run", store=store) == [Transferred("run", 2)]
        assert import_path(tmp_path / "run", store=store) == [Transferred("run", 0)]
        writer.add_scalar("old", float("inf"), 8)
    assert import_path(tmp_path / "run", store=store) == [Transferred("run", 1)]
    assert curve(store, "run", "old") == {7: 1.5, 8: float("inf")}
    assert curve(store, "run", "new") == {7: 0.1}


def test_a_resumed_jobs_values_win_and_the_earlier_ones_are_set_aside(database, tmp_path):
    events(tmp_path / "run", {0: 1, 1: 2}, ".a")
    events(tmp_path / "run", {1: 3, 2: 4}, ".b")
    with pytest.warns(MetranaWarning, match="1 of its points move to run.rewound"):
        import_path(tmp_path / "run", store=database)
    assert curve(database, "run", "train/loss") == {0: 1, 1: 3, 2: 4}
    assert curve(database, "run.rewound-1", "train/loss") == {1: 2}


def test_a_cut_file_is_kept_up_to_there_and_a_damaged_one_is_refused(database, tmp_path):
    path = events(tmp_path / "run", {0: 1, 1: 2, 2: 3})
    whole = path.read_bytes()
    path.write_bytes(whole[:-70] + b"?" + whole[-69:])
    with refused(database, "tfevents.*record 3: its checksum is wrong"):
        import_path(path, store=database)
    path.write_bytes(whole[:-5])
    with pytest.warns(MetranaWarning, match="record 4: the file is cut off"):
        import_path(path, store=database)
    assert curve(database, "run", "train/loss") == {0: 1, 1: 2}


def test_stable_baselines_own_progress_file(database, tmp_path):
    from stable_baselines3.common.logger import configure

    logger = configure(str(tmp_path / "run"), ["csv", "tensorboard"])
    for step, values in {8: {"rollout/ep_rew_mean": 1.0}, 16: {"rollout/ep_rew_mean": 2.0, "train/loss": 0.5}}.items():
        for key, value in values.items():
            logger.record(key, value)
        logger.record("time/total_timesteps", step, exclude="tensorboard")
        logger.dump(step)
    logger.close()
    import_path(tmp_path / "run" / "progress.csv", store=database, run_name="csv")
    import_path(tmp_path / "run", store=database, run_name="both")
    for run in ("csv", "both"):
        assert curve(database, run, "rollout/ep_rew_mean") == {8: 1, 16: 2}
        assert curve(database, run, "train/loss") == {16: 0.5}


@pytest.mark.parametrize("in_between", [False, True])
def test_a_resume_with_a_purge_step_leaves_what_tensorboard_shows(store, tmp_path, in_between):
    from torch.utils.tensorboard import SummaryWriter

    for suffix, purge_step, steps in (("a", 0, range(0, 100, 10)), ("b", 45, (45, 55, 65))):
        if in_between and purge_step:
            assert import_path(tmp_path / "run", store=store) == [Transferred("run", 10)]
        with SummaryWriter(str(tmp_path / "run"), purge_step=purge_step, filename_suffix=suffix) as writer:
            for step in steps:
                writer.add_scalar("loss", purge_step, step)
    with pytest.warns(MetranaWarning, match="5 of its points move to run.rewound"):
        assert import_path(tmp_path / "run", store=store) == [Transferred("run", 3 if in_between else 8)]
    assert import_path(tmp_path / "run", store=store) == [Transferred("run", 0)]
    assert curve(store, "run", "loss") == {0: 0, 10: 0, 20: 0, 30: 0, 40: 0, 45: 45, 55: 45, 65: 45}
    assert curve(store, "run.rewound-1", "loss") == dict.fromkeys(range(50, 100, 10), 0)


@pytest.mark.filterwarnings("ignore:.*resumed")
def test_a_purge_never_moves_a_monitors_episodes(database, tmp_path):
    write(tmp_path / "run" / "monitor.csv", "r,l,t\n1,1,1\n2,1,2\n3,1,3\n")
    events(tmp_path / "run", {0: 1, 5: 2}, ".a")
    import_path(tmp_path / "run", store=database)
    events(tmp_path / "run", {2: 3}, ".b", purge_step=2)
    with refused(database, "other files too.*--replace"):
        import_path(tmp_path / "run", store=database)
    import_path(tmp_path / "run", store=database, replace=True)
    assert curve(database, "run", "train/loss") == {0: 1, 2: 3}
    assert env_points(database, "run", "episode_reward", columns=["value"]) == [(1,), (2,), (3,)]


@pytest.mark.filterwarnings("ignore:.*resumed", "error:.*later value")
def test_cleanrls_returns_are_episodes_too(store, tmp_path):
    tag = "charts/episodic_return"
    events(tmp_path / "run", [(8, 10), (8, 20), (8, 90), (16, 5)], ".a", tag)
    assert import_path(tmp_path / "run", store=store) == [Transferred("run", 2 + 4)]
    assert curve(store, "run", tag) == {8: 90, 16: 5}
    events(tmp_path / "run", [(12, 6), (12, 7)], ".b", tag, purge_step=12)
    import_path(tmp_path / "run", store=store)
    found = env_points(store, "run", "episode_reward", columns=["episode", "rl_step", "value"])
    assert found == [(0, 8, 10), (1, 8, 20), (2, 8, 90), (3, 12, 6), (4, 12, 7)]
