import os
import socket
import subprocess
import sys
import threading
import types

import pytest
from click.testing import CliRunner

import metrana
from metrana.cli import main
from metrana.model.secrets import command_without_secrets, text_without_secrets
from metrana.query import AttrFilter, QueryClient
from metrana.write import provenance

SECRET = "s3cr3tValue99"


def git(*arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The program is `train.py` in a new checkout, and runs from elsewhere."""
    (folder := tmp_path / "code").mkdir()
    (script := folder / "train.py").write_text("lr = 1\n")
    for arguments in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "first"]):
        git("-C", folder, *arguments)
    monkeypatch.setitem(sys.modules, "__main__", types.SimpleNamespace(__file__=str(script)))
    monkeypatch.setattr(sys, "argv", ["train.py", "--api-key", SECRET, "--lr", "0.1"])
    monkeypatch.chdir(tmp_path)
    return folder


def attributes(store, name="run"):
    with QueryClient(store) as client:
        return client.list_run_attributes(name)


def test_each_start_is_recorded_and_runs_are_told_apart_by_it(store, checkout, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    first = git("-C", checkout, "rev-parse", "HEAD")
    for name in ("run", "other"):
        with metrana.init(name, store=store, config={"seed": len(name), "clip": float("nan")}) as run:
            for rl_step in range(3):
                run.log_rl_episode("episode_reward", 1, rl_step)
    git("-C", checkout, "commit", "--allow-empty", "-m", "second")
    second = git("-C", checkout, "rev-parse", "HEAD")
    (checkout / "train.py").write_text("lr = 2\n")
    monkeypatch.delenv("SLURM_JOB_ID")
    metrana.init("run", store=store, rewind_to_rl_step=1).close()
    metrana.tag_run("run", "kept", store=store)

    with QueryClient(store) as client:
        known = client.list_run_attributes("run")
        assert known["sys/command"] == "python train.py --api-key *** --lr 0.1"
        assert (known["sys/host"], known["sys/versions/python"]) == (socket.gethostname(), sys.version.split()[0])
        assert "sys/git/diff" not in known
        assert list(client.fetch_runs(filter=AttrFilter("sys/git/commit") == first)["name"]) == ["other"]
        starts = client.fetch_provenance("run")[["rl_step", "git/commit", "git/dirty", "job_id"]]
        assert starts.values.tolist() == [[-1, first, False, "7"], [1, second, True, None]]
        assert set(client.fetch_events("run")["kind"]) == {"resume", "rewind"}
        assert list(client.diff_runs("run", "other").itertuples(name=None)) == [
            ("config/seed", 3, 5),
            ("sys/git/commit", second, first),
            ("sys/git/dirty", True, False),
            ("sys/job_id", None, "7"),
            ("sys/tags", {"kept"}, None),
        ]
    printed = CliRunner().invoke(main, ["diff", "run", "other", "--store", store, "--format", "csv"]).stdout
    assert printed.splitlines()[:2] == ["attribute,run,other", "config/seed,3,5"]


def test_the_diff_is_stored_if_asked_for_and_no_secret_is(file, checkout, monkeypatch):
    monkeypatch.setenv("SOME_SETTING", "from-the-environment")
    (checkout / "train.py").write_text(f'lr = 2\nHF_TOKEN = "{SECRET}"\n')
    metrana.init("run", store=file, provenance="diff").close()
    assert attributes(file)["sys/git/diff"].endswith("-lr = 1\n+lr = 2\n+HF_TOKEN = ***\n")
    stored = b"".join(path.read_bytes() for path in file.parent.glob(f"{file.name}*"))
    assert SECRET.encode() not in stored and b"from-the-environment" not in stored


@pytest.mark.parametrize("lacking", ["a checkout", "git"])
def test_init_needs_no_checkout_no_git_and_no_name_server(file, checkout, monkeypatch, lacking):
    if lacking == "git":
        monkeypatch.setenv("PATH", "")
    else:
        (checkout / ".git").rename(checkout / "was-git")
    for name in ("getfqdn", "getaddrinfo", "gethostbyname", "gethostbyaddr"):
        monkeypatch.delattr(socket, name)
    metrana.init("run", store=file).close()
    assert "sys/host" in attributes(file) and "sys/git/commit" not in attributes(file)


def test_init_does_not_wait_for_a_slow_git_and_late_imports_count(file, checkout, monkeypatch):
    has_returned, ask = threading.Event(), provenance._git
    monkeypatch.setattr(provenance, "_git", lambda *arguments: ask(*arguments) if has_returned.wait(60) else "")
    monkeypatch.setattr(provenance, "_CLOSE_PATIENCE_SECS", 60)
    with metrana.init("run", store=file) as run:
        has_returned.set()
        monkeypatch.setitem(sys.modules, "tianshou", types.SimpleNamespace(__version__="1.2"))
        run.log("loss", 1)
    assert (attributes(file)["sys/git/branch"], attributes(file)["sys/versions/tianshou"]) == ("main", "1.2")


def test_it_can_be_turned_off(file, monkeypatch):
    monkeypatch.setenv("METRANA_PROVENANCE", "0")
    metrana.init("run", store=file).close()
    assert attributes(file).keys() == {"sys/name", "sys/status", "sys/created_at"}
    with pytest.raises(metrana.MetranaValidationError, match="provenance"):
        metrana.init(store=file, provenance="all")


@pytest.mark.parametrize(
    "line",
    [
        *("--api-key X", "--api_key=X", "--apiKey X", "--APIKEY X", "-token X", "--hf-token X", "--wandb-key X"),
        *("--key X", "--pass X", "--db.pwd=X", "--password -X", "--client-secret X", "--auth X", "--credentials X"),
        *("+wandb.api_key=X", "WANDB.API_KEY X", "AWS_SECRET_ACCESS_KEY=X", "--env=HF_TOKEN=X", "--set token=X"),
        *(
            '{"api_key":"X"}',
            "{'auth':{'token':'X'}}",
            "postgresql://me:X@host/db",
            "https://host/a?b=1&access_token=X",
        ),
        *("-H Authorization:~Bearer~X", "--extra --lr~1~--api-key~X", "--password two~X", "--password=two~X"),
        *("https://XX@host/repo", "-x hf_XX", "-x sk-XX", "https://hooks.slack.com/services/T0/X", "--token1 X"),
    ],
)
def test_secrets_are_hidden_in_every_usual_spelling(line):
    arguments = [part.replace("~", " ").replace("X", SECRET) for part in line.split()]
    shown = command_without_secrets(["python", *arguments, "--seed", "3"], {})
    assert SECRET not in shown and "***" in shown and shown.endswith(" --seed 3")


def test_a_secret_of_the_environment_is_hidden_and_ordinary_options_are_not():
    environment = {"WANDB_API_KEY": SECRET, "PWD": "/home/me/code", "USE_TOKEN": "1"}
    assert command_without_secrets(["-k", SECRET], environment) == "-k ***"
    line = "/home/me/code/a.py --max-tokens 1 --eos-token end --obs_key=state --use-token --tokenizer gpt2 --bypass 1"
    assert command_without_secrets(line.split(), environment) == line
    assert text_without_secrets("a" * 300_000 + " token " * 30_000, os.environ).endswith(" token ")
