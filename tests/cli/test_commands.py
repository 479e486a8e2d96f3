import contextlib
import csv
import http.client
import io
import json
import math
import re
import shlex
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

import metrana
from metrana import transfer
from metrana.cli import main, moving
from tests.cli import reference

RETURNS = "'ret(scale=EPISODE):avg'"
HOSTILE = "=1+1\x1b[31m\x1b]0;x\x07\r\n\x9b\u202e"


def invoke(command, store=None, **options):
    arguments = shlex.split(command) + (["--store", str(store)] if store else [])
    return CliRunner().invoke(main, arguments, catch_exceptions=False, color=True, **options)


def records(command, store):
    result = invoke(f"{command} --format json", store)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout, parse_constant=pytest.fail)


def values(command, store, *columns):
    return [tuple(record[column] for column in columns) for record in records(command, store)]


def fill(store):
    """Environment a completes episodes 0 to 2 and b episodes 0 and 1; then each starts another."""
    with metrana.init("ppo", store=store, config={"lr": 0.5}, experiment_name="x", tags=["t", "u"]) as run:
        run.log("loss", [3.0, 2.0])
        run.log_env_attributes("a", {"map": "maze"})
        run.log_env_attributes("b", {"map": "field"})
        for env_id, returns in {"a": [1.0, 2.0, 6.0], "b": [10.0, 0.1 + 0.2]}.items():
            for episode, value in enumerate(returns):
                run.log_rl_episode("ret", value, rl_step=min(episode, 1), env_id=env_id)
            run.log_rl_environment_step("r", [1, 3, math.nan, math.inf], 2, episode=len(returns), env_id=env_id)
        run.log("total_env_steps", [100, 200, 300])
    with metrana.init("flat", store=store) as run:
        run.log_rl_environment_step("r", [1.0, 2.0], 0, episode=None)
    with metrana.init("mixed", store=store, project_name="odd") as run:
        run.log_rl_environment_step("r", [1.0, 2.0], 0, episode=None)
        run.log_rl_episode("ret", 1.0, 0)
    with metrana.init(HOSTILE, store=store, project_name="odd") as run:
        run.log_env_attributes(HOSTILE, {HOSTILE: HOSTILE})
        run.log_env_attributes("地图", {HOSTILE: "x", "limit": -math.inf})
    return store


@pytest.fixture(scope="module")
def filled(new_store):
    return fill(new_store())


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("cli") / "metrana.db")


def test_runs(filled):
    assert values("runs", filled, "name", "status") == [("flat", "finished"), ("ppo", "finished")]
    assert values("runs --order-by 'attr(sys/name) DESC' -n 1", filled, "name") == [("ppo",)]
    (run,) = records("runs --experiment x -a config/lr -a sys/tags -s 'loss(scale=ML_STEP):last'", filled)
    assert (run["config/lr"], run["sys/tags"], run["loss(scale=ML_STEP):last"]) == (0.5, ["t", "u"], 2.0)


def test_info(filled):
    assert records("info ppo", filled) == [
        {"run": "ppo", "environments_count": 2, "latest_episode": 3, "latest_rl_step": 2}
    ]
    assert values("info ppo --metrics", filled, "metric", "scale") == [("r", "ENVIRONMENT_STEP"), ("ret", "EPISODE")]
    assert records("info ppo --attributes", filled) == [{"path": "map", "kind": "string"}]


def test_envs_show_completed_episodes_unless_told_otherwise(filled):
    columns = ("environment_id", "current_episode", "map", RETURNS.strip("'"))
    assert values("envs ppo", filled, *columns) == [("a", 2, "maze", 6.0), ("b", 1, "field", 0.1 + 0.2)]
    assert values("envs ppo --exact", filled, *columns) == [("a", 3, "maze", None), ("b", 2, "field", None)]
    assert values(f"envs ppo --rl-step 0 --order-by {RETURNS} --skip 1", filled, *columns) == [("b", 0, "field", 10.0)]
    assert values("envs ppo --episodes :1 --filter 'attr(map) ~= \"z\"'", filled, *columns) == [("a", 1, "maze", 1.5)]


def test_envs_of_a_run_without_episodes(filled):
    assert values("envs flat -s 'r(scale=ENV_STEP):sum'", filled, "r(scale=ENVIRONMENT_STEP):sum") == [(3.0,)]
    assert invoke("envs flat", filled).stderr == ""


def test_a_non_episodic_series_beside_episodes_points_to_exact(local):
    command = "envs mixed --project odd --rl-step 0 -s 'r(scale=ENV_STEP):max'"
    assert "--exact" in invoke(command, local).stderr
    assert values(f"{command} --exact", local, "r(scale=ENVIRONMENT_STEP):max") == [(2.0,)]


def test_episodes(filled):
    columns = ("environment_id", "episode")
    assert values(f"episodes ppo --order-by {RETURNS} -n 2", filled, *columns) == [("b", 1), ("a", 0)]
    assert values("episodes ppo -e a --rl-steps 1:", filled, *columns) == [("a", 1), ("a", 2)]
    assert values("episodes ppo -e b --episodes 1: --running", filled, *columns) == [("b", 1), ("b", 2)]


def test_buckets(filled):
    command = "buckets ppo 'r(scale=ENV_STEP)' -e b --buckets 2"
    columns = ("environment", "series", "episode", "env_step", "value", "max", "count", "non_finite")
    assert values(f"{command} --episode 9", filled, *columns) == [
        ("b", "r", 2, 0, 2.0, 3.0, 2, None),
        ("b", "r", 2, 2, None, None, 0, "nan inf"),
    ]
    assert values(f"{command} --rl-step 2 --timestamps", filled, "rollout_idx", "env_step") == [(0, 1), (2, 3)]
    assert records(f"{command} --rl-step 0", filled) == []


def test_aggregate(filled):
    command = f"aggregate ppo {RETURNS}"
    assert values(command, filled, "rl_step", "avg", "environments") == [(0, 5.5, 2), (1, pytest.approx(2.15), 2)]
    assert values(f"{command} --across episodes --agg 'min, median' --total-steps 200:", filled, "median") == [(2.0,)]
    assert values(f"{command} --episodes : --bucket-width 2 --agg max", filled, "episode", "max") == [(0, 5.15), (2, 6)]
    assert values(f"{command} --overall -g 'attr(map)'", filled, "map", "avg") == [("field", 5.15), ("maze", 3.0)]


def test_a_table_aligns_and_says_when_it_is_cut(local):
    result = invoke(f"episodes ppo -a map -s {RETURNS} --skip 2 -n 3", local)
    assert result.stdout.splitlines() == [
        "environment_id  episode  first_rl_step  last_rl_step  map    ret(scale=EPISODE):avg",
        "a                     2              1             1  maze                        6",
        "b                     0              0             0  field                      10",
        "b                     1              1             1  field                     0.3",
    ]
    assert "3 of 5 rows" in result.stderr


def test_only_a_table_stops_at_fifty_rows(tmp_path):
    with metrana.init("many", store=tmp_path / "s.db") as run:
        run.log_rl_episode("ret", [0.0] * 60, 0, env_id=[f"e{slot}" for slot in range(60)])
    assert len(invoke("envs many", tmp_path / "s.db").stdout.splitlines()) == 51
    assert len(invoke("envs many --format csv", tmp_path / "s.db").stdout.splitlines()) == 61


def test_names_cannot_command_a_terminal(local):
    run = f"{shlex.quote(HOSTILE)} --project odd"
    for command in ("runs --project odd", f"envs {run}", f"envs {run} --format json", f"delete {run}"):
        shown = invoke(command, local, input="n\n").output
        assert "=1+1" in shown
        assert shown.replace("\n", "").isprintable()


def test_names_stay_exact_in_json_and_are_no_formulas_in_csv(local):
    command = f"envs {shlex.quote(HOSTILE)} --project odd"
    assert values(command, local, "environment_id", HOSTILE, "limit") == [
        (HOSTILE, HOSTILE, None),
        ("地图", "x", "-Infinity"),
    ]
    written = invoke(f"{command} --format csv", local).stdout_bytes.decode()
    first, _ = csv.DictReader(io.StringIO(written, newline=""))
    assert first["environment_id"] == first[f"'{HOSTILE}"] == f"'{HOSTILE}"


def test_warnings_are_plain_lines_on_standard_error(local):
    result = invoke("aggregate ppo 'rett(scale=EPISODE):avg' --format json", local)
    assert (result.exit_code, json.loads(result.stdout)) == (0, [])
    assert result.stderr.startswith("Warning: ")
    assert "'ret'" in result.stderr


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("info pp0", 1, "Did you mean 'ppo'"),
        ("envs ppo --filter 'attr(map) =='", 1, "\n  attr(map) ==\n              ^"),
        ("envs ppo --rl-steps 5:2", 1, "ends before it starts"),
        (f"aggregate ppo {RETURNS} --agg mode", 1, "median"),
        ("buckets ppo 'r(scale=ENV_STEP)' -e c", 1, "'c'"),
        ("aggregate ppo loss:avg", 1, "NAME(scale=EPISODE)"),
        ("rename ppo flat", 1, "already exists"),
        ("import /no/such/folder", 1, "/no/such/folder"),
        ("envs ppo --episode 1 --rl-step 1", 2, "only one of --episode and --rl-step"),
        ("envs ppo --episodes 5", 2, "10:20"),
        (f"aggregate ppo {RETURNS} --overall --episodes :", 2, "no range"),
        ("import x --column episode", 2, "ROLE=NAME"),
    ],
)
def test_mistakes_get_a_message_and_an_exit_code(local, command, code, message):
    result = invoke(command, local)
    assert (result.exit_code, result.stdout) == (code, "")
    assert message in result.stderr


@pytest.mark.parametrize("command", ["runs", "vacuum", "delete a -y", "upgrade"])
def test_a_missing_store_is_named_and_not_created(tmp_path, command):
    result = invoke(command, env={"METRANA_URL": str(tmp_path / "typo.db")})
    assert result.exit_code == 1
    assert str(tmp_path / "typo.db") in result.stderr
    assert "--store" in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_ui_serves_until_interrupted(local):
    command = [sys.executable, "-m", "metrana", "ui", "--store", local, "--port", "0", "--no-browser"]
    with subprocess.Popen([*command, "--allow-host", "lab.test"], stdout=subprocess.PIPE, text=True) as server:
        try:
            port = re.search(r"http://127\.0\.0\.1:(\d+)/", server.stdout.readline())[1]
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(port))) as connection:
                connection.request("GET", "/", headers={"Host": "lab.test"})
                assert connection.getresponse().status == 200
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


def test_a_password_is_never_shown(postgres_server):
    result = invoke("runs", postgres_server.url("absent").replace("metrana@", "metrana:hunter2@"))
    assert result.exit_code == 1
    assert "absent" in result.stderr
    assert "hunter2" not in result.output


def test_tidying(tmp_path):
    store = fill(tmp_path / "s.db")
    assert invoke("rename ppo best", store).exit_code == 0
    assert invoke("delete best", store, input="n\n").exit_code == 1
    assert "Deleted flat" in invoke("delete flat", store, input="y\n").stdout
    assert values("runs", store, "name") == [("best",)]
    assert invoke("vacuum", store).stdout.startswith("Freed ")
    assert invoke("sync", store).stdout == "Nothing was waiting.\n"


def test_moving(local, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = records("episodes ppo", local)
    assert invoke(f"copy {local} copy.db --run ppo").stdout == "ppo: 18 points copied\n"
    assert invoke("export out --run ppo", local).stdout == "ppo: 18 points written\n"
    assert invoke("import out", "back.db").stdout == "ppo: 18 points added\n"
    assert records("episodes ppo", "copy.db") == records("episodes ppo", "back.db") == expected

    (tmp_path / "t.csv").write_text("t;score\n4;1,5\n")
    assert invoke("import t.csv --run-name t --column step=t --metric score --decimal ,", "t.db").exit_code == 0
    assert values("runs -s 'score(scale=ML_STEP):last'", "t.db", "name", "score(scale=ML_STEP):last") == [("t", 1.5)]


def test_every_format_of_transfer_is_offered():
    assert (moving.IMPORT_FORMATS, moving.EXPORT_FORMATS) == (transfer.IMPORT_FORMATS, transfer.EXPORT_FORMATS)


def test_help_loads_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "metrana", "--help"], capture_output=True, text=True
    )
    assert done.stdout.startswith("Usage: metrana")
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"alembic", "fastapi", "gymnasium", "lark", "matplotlib", "pandas", "pyarrow"}


def test_the_reference_is_current():
    # By words, since click's versions wrap lines differently.
    written = reference.PAGE.read_text(encoding="utf-8")
    assert written.split() == reference.current_page().split(), "run: python -m tests.cli.reference"
