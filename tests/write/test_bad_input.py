import sqlite3

import numpy as np
import pytest

import metrana
from tests.write.stored import Stored

LOOP = {}
LOOP["again"] = LOOP


def step(metric="r", value=1.0, rl_step=5, episode=3, **others):
    return lambda run: run.log_rl_environment_step(metric, value, rl_step, episode=episode, **{"env_id": "a", **others})


def vector(**others):
    return step(value=np.ones(2), env_id=["a", "b"], **others)


REFUSED = [
    ("episode goes back", step(episode=2)),
    ("episode goes back", step(value=[1, 2], episode=[4, 3])),
    ("episode goes back.*'b'", step(value=[1, 2], episode=[4, 2], env_id=["a", "b"])),
    ("env_step must advance", step(env_step=0)),
    ("env_step must advance", step(value=[1, 2], env_step=[4, 4])),
    ("env_step must advance.*'b'", step(value=[1, 2], episode=[4, 3], env_step=[0, 0], env_id=["a", "b"])),
    ("env_step must advance", step({"new": 1, "r": 1}, None, env_step=0)),
    ("rl_step goes back", step(rl_step=4)),
    ("rl_step goes back", step(value=[1, 2], rl_step=[7, 6])),
    ("episode goes back.*'b'", vector(episode=np.array([4, 2]))),
    ("episode must be an integer", vector(episode=np.array([3, 2**53 + 1]))),
    ("episode must be an integer", vector(episode=np.array([3, -(2**63)]))),
    ("episode must be an integer", vector(episode=np.array([3.0, 3.5]))),
    ("env_step must advance.*'b'", vector(env_step=np.array([1, 0]))),
    ("rl_step goes back", vector(rl_step=4)),
    ("episode must not be None", vector(episode=None)),
    ("episode must not be None", step(episode=None)),
    ("episode must be an integer", step(episode=-1)),
    ("episode must be an integer", step(episode=3.5)),
    ("episode must be an integer", step(episode=float("nan"))),
    ("episode must be an integer", step(episode=1e30)),
    ("rl_step is a float32 above 16,777,216", step(rl_step=np.float32(2**24 + 3))),
    ("episode must be an integer", step(episode=True)),
    ("episode must be an integer", step(value=[1], episode=np.array([2**63], dtype=np.uint64))),
    ("rl_step must be an integer", step(rl_step=2**53 + 1)),
    ("rl_step must be an integer", step(rl_step=None)),
    ("env_step must be an integer", step(episode=4, env_step=-1)),
    ("env_step of 'r' would pass", step(value=[1, 2], env_step=2**53)),
    (r"value of 'r' has shape \[3\]", step(value=[1, 2, 3], env_id=["a", "b"])),
    (r"value of 'r' has shape \[\]", step(env_id=["a", "b"])),
    (r"value of 'r' has shape \[1, 1\]", step(value=[[1]])),
    (r"episode has shape \[3\]", step(value=np.ones((2, 3)), episode=[3, 3, 3], env_id=["a", "b"])),
    ("value of 'r' must be a real number", step(value="1")),
    ("value of 'r' must be a real number", step(value=None)),
    ("value of 'r' must be a real number", step(value=1j)),
    ("value of 'r' must be a real number", step(value=10**5000)),
    ("value of 'r' must be a real number", step(value=[[1], [1, 2]], env_id=["a", "b"])),
    ("value of 'r' must be a real number", step(value=np.ma.array([1, 2], mask=[0, 1]))),
    ("value of 'bad' has shape", step({"r": [1], "bad": [[1]]}, None)),
    ("two values for 'r/x'", step({"r/x": 1, "r": {"x": 2}}, None)),
    ("nested more than 32", step(LOOP, None)),
    ("value must be None", step({"r": 1})),
    ("env_id names 'a' more than once", step(value=[1, 2], env_id=["a", "a"])),
    ("env_id must be a string", step(env_id=0.5)),
    ("env_id must be a string", step(value=[1, 2], env_id={"a", "b"})),
    ("env_id must be a string", step(value=[1, 2], env_id=np.array([True, False]))),
    ("env_id must be a string", step(value=[1], env_id=[["a"]])),
    ("env_id must not be empty", step(env_id="")),
    ("metric_name must be text without NUL", step("a\0")),
    ("metric_name has 513 characters", step("x" * 513)),
    ("metric_name must be a string", step(["r"])),
    ("labels.*lone surrogate", step(labels={"a": "\ud800"})),
    (r"labels\['agent'\] must be a string", step(labels={"agent": [0]})),
    ("labels must be a mapping", step(labels=["a"])),
    ("labels has 33 entries", step(labels={str(n): "" for n in range(33)})),
    ("evaluation must be", step(evaluation="yes")),
    ("contradicts", step(evaluation=True, labels={"evaluation": "false"})),
    ("timestamp must be", step(timestamp=1_700_000_000_000_000_000)),
    ("timestamp must be", step(timestamp=float("nan"))),
    ("timestamp must be", step(timestamp="today")),
    ("use log_rl_episode", lambda run: run.log("loss", 1, scale="EPISODE")),
    ("use log_rl_environment_step", lambda run: run.log("loss", 1, scale=metrana.Scale.ENV_STEP)),
    ("scale must be", lambda run: run.log("loss", 1, scale="EPOCH")),
    ("step has shape", lambda run: run.log({"fine": [1, 2], "loss": [1, 2, 3]}, step=[0, 1])),
    ("scalar or 1-D", lambda run: run.log("loss", [[1]])),
    ("would pass", lambda run: run.log("loss", [1, 2], step=2**53)),
    ("must be a scalar", lambda run: run.log_rl_episode("return", [1, 2], 0)),
    ("episode has shape", lambda run: run.log_rl_episode("return", [1, 2], 0, episode=[1], env_id=["a", "b"])),
    ("value must be a mapping", lambda run: run.log_env_attributes("a", 3)),
    ("'bad' must be text without NUL", lambda run: run.log_env_attributes("new", {"fine": 1, "bad": "\0"})),
    ("nested more than 32", lambda run: run.log_config(LOOP)),
    ("nested more than 32", lambda run: run.log_config({"list": [LOOP]})),
    ("the limit is 1,000,000", lambda run: run.log_attributes("long", "x" * 1_000_001)),
    ("config must be a mapping", lambda run: run.log_config([1])),
    ("under sys/", lambda run: run.log_attributes("sys", {"tags": 1})),
    ("each of tags must be a string", lambda run: run.add_tags(["fine", 1])),
    ("timeout_secs must be", lambda run: run.flush(-1)),
    ("status must be", lambda run: run.close("crashed")),
]


def test_a_refused_call_names_its_cause_and_stores_nothing(file):
    with metrana.init("run", store=file) as run:
        step(value=[1, 10], env_id=["a", "b"])(run)
        for message, call in REFUSED:
            with pytest.raises(metrana.MetranaValidationError, match=message):
                call(run)
        step(value=[2, 20], env_id=["a", "b"])(run)

    stored = Stored(file)
    assert stored.steps == {("r", "a"): [(3, 0, 5, 1), (3, 1, 5, 2)], ("r", "b"): [(3, 0, 5, 10), (3, 1, 5, 20)]}
    assert (len(stored.series), len(stored.environments), stored.attributes) == (1, 2, {})


@pytest.mark.parametrize(
    "arguments",
    [{"run_name": ""}, {"resume_strategy": "must"}, {"rewind_to_rl_step": -2}, {"config": 3}, {"tags": [None]}],
    ids=lambda arguments: next(iter(arguments)),
)
def test_a_refused_init_creates_nothing(file, arguments):
    with pytest.raises(metrana.MetranaValidationError, match=next(iter(arguments))):
        metrana.init(store=file, **arguments)
    assert not file.exists()


def test_too_many_series_are_refused(file, monkeypatch):
    monkeypatch.setattr("metrana.store.ids.MAX_SERIES_PER_RUN", 2)
    with metrana.init("run", store=file) as run:
        run.log("a", 1)
        run.log_rl_episode("b", 1, 0)
        with pytest.raises(metrana.MetranaValidationError, match="at most 2"):
            run.log("c", 1)
        run.log("a", 2)
    with metrana.init("run", store=file, resume_strategy="allow") as run:
        run.log("a", 3)
        with pytest.raises(metrana.MetranaValidationError, match="at most 2"):
            run.log("c", 1)
    assert Stored(file).points == {"a": {0: 1, 1: 2, 2: 3}}


def test_a_folder_is_not_a_store(tmp_path):
    for call in (metrana.init, metrana.sync):
        with pytest.raises(metrana.MetranaStoreError, match="is a folder"):
            call(store=tmp_path)


def test_other_files_are_left_untouched(tmp_path):
    (tmp_path / "notes").write_text("not a database, but long enough to be taken for one" * 20)
    with sqlite3.connect(tmp_path / "other") as other:
        other.execute("CREATE TABLE theirs (x)")
    metrana.init("run", store=tmp_path / "newer").close()
    with sqlite3.connect(tmp_path / "newer") as newer:
        newer.execute("UPDATE mt_version SET version_num = '9999'")
    newer.close()

    for name, message in [("notes", "not a database"), ("other", "not a metrana store"), ("newer", "Upgrade")]:
        before = (tmp_path / name).read_bytes()
        with pytest.raises(metrana.MetranaStoreError, match=message):
            metrana.init("run", store=tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
