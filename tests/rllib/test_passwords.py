"""A store's password reaches whoever trains, and no file."""

import os
import pickle
from pathlib import Path

import psycopg
import pytest
import ray
from ray import cloudpickle, tune
from ray.rllib.algorithms.algorithm import Algorithm

import metrana
from metrana.callbacks import MetranaCallback
from metrana.model.errors import MetranaStoreError
from metrana.rllib import passwords
from tests.rllib.configs import built, recording, save, tiny, train
from tests.rllib.oracle import Stored

PASSWORD = "correct-horse"


@pytest.fixture(scope="module")
def guarded_user(postgres_server):
    """A user whom the tests' server lets in only with the password."""
    with psycopg.connect(postgres_server.url(), autocommit=True) as connection:
        connection.execute(f"CREATE ROLE guarded LOGIN SUPERUSER PASSWORD '{PASSWORD}'")
        rules = Path(connection.execute("SHOW hba_file").fetchone()[0])
        rules.write_text(f"host all guarded 127.0.0.1/32 md5\n{rules.read_text()}")
        connection.execute("SELECT pg_reload_conf()")
    return f"guarded:{PASSWORD}"


@pytest.fixture
def guarded_store(postgres_server, guarded_user):
    return postgres_server.new_store().replace("metrana@", f"{guarded_user}@")


def files_with_the_password(folder):
    return [path for path in folder.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
@pytest.mark.parametrize(
    "url", [f"postgresql://me:{PASSWORD}@127.0.0.1/a", f"postgresql://127.0.0.1/b?password={PASSWORD}"]
)
def test_the_default_stores_password_is_left_out_and_found_again(monkeypatch, dumps, url):
    monkeypatch.setenv("METRANA_URL", url)
    sent = dumps(MetranaCallback)
    monkeypatch.setattr(passwords, "_known", {})  # as in another process

    assert PASSWORD.encode() not in sent
    store = pickle.loads(sent)._settings.with_password().init_arguments["store"]
    assert PASSWORD in store.url.render_as_string(hide_password=False)


@pytest.mark.training
@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.usefixtures("ray_session")
def test_a_checkpoint_has_no_password_and_training_goes_on_from_it(guarded_store, tmp_path, monkeypatch, opened):
    with metrana.init("run" if opened else "other", store=guarded_store) as run:
        with built(tiny(MetranaCallback.configure(run=run) if opened else recording(guarded_store))) as first:
            train(first, 1)
            checkpoint = save(first, tmp_path / "checkpoint")
        passwords._known.clear()  # as when the script has ended
        for name in [name for name in os.environ if name.startswith("METRANA_PASSWORD_")]:
            del os.environ[name]
        while passwords._keepers:
            ray.kill(passwords._keepers.popitem()[1][1])
        second = Algorithm.from_checkpoint(checkpoint)
        with pytest.raises(MetranaStoreError, match="does not hold the store's password: set PGPASSWORD"):
            second.train()
        monkeypatch.setenv("METRANA_URL", guarded_store)
        second.train()
        second.stop()

    assert not files_with_the_password(tmp_path)
    assert list(Stored(guarded_store).steps_per_rl_step()) == [1, 2]


@pytest.mark.training
def test_a_trial_is_let_in_and_its_folder_has_no_password(guarded_store, tmp_path, ray_session):
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(guarded_store.replace(f":{PASSWORD}", ""))
    config, stop = tiny(recording(guarded_store, strict=True)).to_dict(), {"training_iteration": 1}
    (trial,) = tune.run(
        "PPO", config=config, stop=stop, checkpoint_at_end=True, storage_path=str(tmp_path), verbose=0
    ).trials

    assert list(Stored(guarded_store, f"run-{trial}").steps_per_rl_step()) == [1]
    assert {"params.pkl", "class_and_ctor_args.pkl"} <= {path.name for path in tmp_path.rglob("*")}
    assert not files_with_the_password(tmp_path)
