"""The script's process, and its children."""

import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.launcher.launching import SCRIPTS, launch, run_alone

slow = pytest.mark.slow


def script(folder, code, name="train.py"):
    (path := folder / name).parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(code))
    return name


@pytest.mark.parametrize("start", [["code/train.py"], ["-m", "code2.train"]])
def test_the_script_sees_what_python_would_give_it(tmp_path, monkeypatch, start):
    code = """
        import json, sys
        customised = getattr(sys.modules["sitecustomize"], "is_mine", False)
        print(json.dumps([sys.argv, sys.path, __name__, __file__, customised, "numpy" in sys.modules]))
    """
    script(tmp_path, code, "code/train.py")
    script(tmp_path, code, "code2/train.py")
    script(tmp_path, "is_mine = True", "site/sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    arguments = [*start, "--store", "x", "--help", "--", "-m", "a b"]
    done = launch(tmp_path, *arguments)
    assert done.report == run_alone(tmp_path, *arguments).report
    assert done.report[-2:] == [True, False]
    assert "nothing was recorded" in done.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give a Python script"),
        (["-m"], "Give a Python script"),
        (["--stor", "a.db", "train.py"], "no option --stor"),
        (["python", "train.py"], "Leave out the word python"),
        (["--store", "train.py", "train.py"], "train.py"),
    ],
)
def test_a_wrong_command_starts_nothing(tmp_path, arguments, message):
    script(tmp_path, "print('started')\n" * 100)
    done = launch(tmp_path, *arguments)
    assert done.status in (1, 2) and message in done.err
    assert "Traceback" not in done.err and not done.out


@slow
def test_wandb_is_ours_and_the_same_command_runs_twice(tmp_path, store):
    code = """
        import importlib.metadata, importlib.util, os, sys
        assert importlib.util.find_spec("wandb") and "wandb" not in sys.modules
        os.chdir("/")
        import wandb.sdk.lib.runid
        from wandb.sdk.wandb_run import Run
        from metrana.integrations import wandb as ours
        assert wandb is ours and importlib.metadata.version("wandb") == wandb.__version__
        assert "metrana" in str(importlib.metadata.distribution("wandb").locate_file(""))
        assert importlib.util.find_spec("wandb")
        try:
            import wandb.proto
        except ModuleNotFoundError:
            assert isinstance(wandb.init(name="same", project="mine"), Run)
        wandb.log({"loss": 1.0, "total_env_steps": 5})
        1 / 0
    """
    from metrana.query import QueryClient

    for name in ("same", "same-2"):
        done = launch(tmp_path, "--store", store, script(tmp_path, code))
        assert done.status == 1
        assert (
            f"ZeroDivisionError: division by zero\nmetrana: the diagnosis of {name}, in project mine (failed):"
            in done.err
        )
        with QueryClient(store, project_name="mine") as client:
            assert client.list_run_attributes(name)["sys/status"] == "failed"
            assert client.fetch_float_series(name, "script/total_env_steps").iloc[0, 0] == 5


@slow
@pytest.mark.parametrize(
    ("ending", "status", "stored"),
    [("sys.exit(3)", 3, "failed"), ("os._exit(0)", 0, "finished"), ("wandb.finish(), sys.exit(3)", 3, "finished")],
)
def test_a_run_ends_as_its_script_did(tmp_path, ending, status, stored):
    done = launch(tmp_path, script(tmp_path, f"import os, sys, wandb\nwandb.init(name='a')\n{ending}"))
    assert (done.status, done.client.list_run_attributes("a")["sys/status"]) == (status, stored)
    assert f"the diagnosis of a{' (failed)' * (stored == 'failed')}:" in done.err
    assert done.client.fetch_events("a").empty


@slow
def test_episodes_that_are_left_without_a_return_are_mentioned(tmp_path):
    code = """
        import gymnasium
        env = gymnasium.make("MountainCar-v0")
        for steps in range(20, 0, -1):
            env.reset()
            for _ in range(steps):
                env.step(0)
    """
    assert launch(tmp_path, script(tmp_path, code)).err.count("resets many episodes before they end") == 1


@slow
def test_a_crash_on_a_nan_is_named_and_leaves_no_traceback_of_ours(tmp_path):
    code = """
        import gymnasium, numpy, os, sys, wandb
        wandb.init(name="a")
        envs = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync")
        envs.reset(), envs.step([0, 0])
        os.kept, sys.kept = envs, list(sys.modules.values())  # until our modules have been cleared
        try:
            numpy.random.choice(2, p=[numpy.nan, 1])
        finally:
            wandb.finish()
    """
    done = launch(tmp_path, script(tmp_path, code))
    assert done.status == 1 and "Exception ignored" not in done.err
    assert "the diagnosis of a (failed):\nFault (non_finite): A NaN or an infinity ended the run" in done.err
    assert done.err.count("Not checked") == 1


@slow
def test_a_script_that_uses_metrana_gets_nothing_twice(tmp_path, monkeypatch):
    code = """
        from metrana.integrations.gymnasium import MetranaWrapper
        import json, metrana, sys, tensorboardX
        from coins import Coins, episode
        with metrana.init("mine") as run:
            wrapped, by_hand = MetranaWrapper(Coins(), run), Coins(1)
            episode(wrapped), episode(by_hand)
            tensorboardX.SummaryWriter("runs/a").add_scalar("loss", 2.0, 7)
        print(json.dumps(wrapped.unwrapped.scores))
    """
    monkeypatch.setenv("PYTHONPATH", str(SCRIPTS), prepend=os.pathsep)
    done = launch(tmp_path, script(tmp_path, code))
    assert {"env-0": done.report} == done.returns("mine")
    assert (done.runs, done.series("mine", "loss")) == (["mine"], {7: 2.0})
    assert "uses metrana itself" in done.err and "the diagnosis of mine" in done.err


@slow
def test_workers_and_ranks_join_the_run_that_is_open(tmp_path):
    done = launch(tmp_path, SCRIPTS / "processes.py")
    scores, (alone, *others) = done.report, done.runs
    assert others == ["learner", "ranks"]
    assert done.returns(alone) == {"env-0": scores["0"]}
    assert done.returns("learner") == {"worker1-0": scores["1"] + scores["2"]}
    assert done.returns("ranks") == {"env-0": scores["10"], "rank1-0": scores["11"]}
    assert done.series("learner", "worker1/loss") == {1000: 2}
    findings = done.client.diagnose("learner").findings.set_index("check")
    assert findings.loc["non_finite", "from_rl_step"] == done.client.get_rl_info("learner").latest_rl_step > 4


@slow
def test_each_signal_arrives_once_and_a_fatal_one_ends_the_command(tmp_path):
    code = """
        import os, signal, sys
        numbers = signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        print(os.getpid(), flush=True)
        while True:
            print(signal.sigwait(numbers).name, flush=True)
    """
    command = [sys.executable, "-m", "metrana", "run", script(tmp_path, code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background job, as this suite is in CI, ignores SIGINT, and so would the command.
    heeding = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes, **heeding) as process:
        try:
            child = psutil.Process(int(process.stdout.readline()))
            # Ctrl-C goes to the whole group. The command takes its signals in order, so a repeat would come next.
            for send, number in [(os.killpg, signal.SIGINT), (os.kill, signal.SIGUSR1), (os.kill, signal.SIGINT)]:
                send(process.pid, number)
                assert process.stdout.readline() == f"{number.name}\n"
            process.terminate()
            assert process.communicate()[0] == ""
        finally:
            process.kill()
    assert process.returncode == -signal.SIGTERM
    assert not child.is_running()
