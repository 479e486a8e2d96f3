import pytest

from metrana import MetranaWarning
from metrana.transfer import Transferred, import_path
from tests.transfer.support import curve, refused


def events(folder, values, suffix=""):
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(folder), filename_suffix=suffix) as writer:
        for step, value in values.items():
            writer.add_scalar("train/loss", value, step)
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


def test_a_resumed_jobs_values_win_with_a_warning(database, tmp_path):
    events(tmp_path / "run", {0: 1, 1: 2}, ".a")
    events(tmp_path / "run", {1: 3, 2: 4}, ".b")
    with pytest.warns(MetranaWarning, match="'train/loss' at step 1 is 3.0.*later value is kept"):
        import_path(tmp_path / "run", store=database)
    assert curve(database, "run", "train/loss") == {0: 1, 1: 3, 2: 4}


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
