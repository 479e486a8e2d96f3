import json
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from click.testing import CliRunner

import metrana
from metrana.alerts import project
from metrana.alerts.destinations import Command
from metrana.alerts.ledger import Ledger
from metrana.cli import main
from metrana.read.sql import runs as run_sql
from tests.diagnose.cases import CASES
from tests.diagnose.runs import ONSET, STEPS, Training
from tests.support import served


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.status == 200:
            self.server.texts.append(body["text"])
        self.send_response(self.server.status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hook():
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.status, server.texts, server.url = 200, [], f"http://127.0.0.1:{server.server_port}/secret-path"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def invoke(store, *arguments):
    return CliRunner().invoke(main, [*arguments, "--store", str(store)], catch_exceptions=False)


def look(store, hook, *arguments):
    """What a new watcher posts at its one look."""
    hook.texts.clear()
    done = invoke(store, "watch", "--once", "--webhook", hook.url, *arguments)
    assert (done.exit_code, done.stderr) == (0, "")
    return list(hook.texts)


def test_each_crash_and_nan_is_posted_once_across_restarts(store, hook):
    def attempt(name, values, status, **arguments):
        with metrana.init(name, store=store, resume_strategy="allow", **arguments) as run:
            for rl_step, value in values.items():
                run.log_rl_episode("episode_reward", value, rl_step)
            run.close(status)

    attempt("fine", {0: 1}, "finished")
    attempt("stopped", {0: 1}, "interrupted")
    attempt("bad", {0: 1, 1: float("nan")}, "failed")
    crash, fault = look(store, hook)
    assert crash == "The run 'bad' of project 'default' failed at RL step 1."
    assert fault.startswith("The run 'bad' of project 'default' has a fault.\n") and "NaN" in fault
    metrana.rename_run("bad", "worse", store=store)
    assert look(store, hook) == []
    attempt("worse", {2: 1}, "failed")
    assert look(store, hook) == ["The run 'worse' of project 'default' failed at RL step 2."]
    attempt("worse", {1: float("nan")}, "finished", rewind_to_rl_step=0)
    assert ["NaN" in text for text in look(store, hook)] == [True]


def test_a_fall_and_its_cause_are_one_alert(file, hook):
    training = Training()
    CASES["sensor_stuck"][0](training)
    run = metrana.init("live", store=file)
    posted = []
    for steps in (range(STEPS - 5), range(STEPS - 5, STEPS)):
        training._log_steps(run, steps)
        run.flush()
        posted.append(look(file, hook))
    run.close()
    (alert,), () = posted
    assert "episode_reward fell" in alert and "Fault (observation)" in alert
    assert look(file, hook) == []
    assert invoke(file, "watch", "live", "--fail").exit_code == 3


def test_a_live_fault_is_posted_once_it_has_shown_twice_and_its_later_fall_is_not(file, hook):
    training = Training()
    CASES["sensor_stuck"][0](training)
    run = metrana.init("live", store=file)
    posted = []
    for steps in (range(ONSET + 5), range(ONSET + 5, ONSET + 9), range(ONSET + 9, STEPS)):
        training._log_steps(run, steps)
        run.flush()
        posted.append(look(file, hook))
    run.close()
    (), (alert,), () = posted
    assert "Fault (observation)" in alert
    assert look(file, hook) == []


def test_a_run_that_hangs_or_is_killed_is_told(file, hook, monkeypatch):
    run = metrana.init("run", store=file, provenance=False)
    for _ in range(2):
        run.log("loss", 1)
        run.flush()
        assert look(file, hook, "--silence", "0.01") == []
        time.sleep(0.02)
        assert ["has logged nothing" in text for text in look(file, hook, "--silence", "0.01")] == [True]
        assert look(file, hook, "--silence", "0.01") == []
    monkeypatch.setattr(run_sql, "CRASHED_AFTER_MILLIS", -1000)
    assert ["killed or cut off" in text for text in look(file, hook)] == [True]
    assert look(file, hook) == []


def test_the_first_look_leaves_out_old_runs(file, hook, monkeypatch):
    monkeypatch.setattr(project, "_HISTORY_SECS", -1)
    metrana.init("old", store=file).close("failed")
    assert look(file, hook) == []
    metrana.init("new", store=file).close("failed")
    assert look(file, hook) == ["The run 'new' of project 'default' failed."]


@pytest.mark.parametrize("status", [500, 302])
def test_an_alert_waits_for_its_webhook_and_a_runs_text_stays_text(file, hook, tmp_path, monkeypatch, status):
    monkeypatch.chdir(tmp_path)
    name = "<!channel> @here $(touch a); `touch b` & <http://localhost|x>"
    metrana.init(name, store=file).close("failed")
    command = 'cat >> told; printf %s "$METRANA_ALERT_KIND $METRANA_ALERT_RUN" >> told'
    hook.status = status
    done = invoke(file, "watch", "--once", "--webhook", hook.url, "--command", command)
    assert done.exit_code == 1 and f"answered {status}" in done.stderr and "secret-path" not in done.output
    hook.status = 200
    (text,) = look(file, hook, "--command", command)
    assert "&lt;!channel&gt; @\u200bhere" in text and "<" not in text
    assert (tmp_path / "told").read_text() == f"The run {name!r} of project 'default' failed.\ncrash {name}"
    assert not (tmp_path / "a").exists() and not (tmp_path / "b").exists()


def test_a_second_watcher_and_a_bad_webhook_are_refused(file):
    metrana.init("run", store=file).close()
    with closing(Ledger((str(file), "default", "default", None), [Command("true")])):
        assert "already sending" in invoke(file, "watch", "--once", "--command", "true").stderr
    assert "must be a URL" in invoke(file, "watch", "--once", "--webhook", "hooks").stderr


def test_tags_and_notes_leave_a_run_as_it_is(store):
    with metrana.init("run", store=store, tags="draft") as run:
        run.log_rl_episode("episode_reward", 1, 5)
        assert invoke(store, "tag", "run", "a", "b", "--remove", "draft").stdout == "a\nb\n"
        run.add_tags("c")
        run.close("failed")
    invoke(store, "note", "run", "Figure 2\n'; --")
    assert "failed" in invoke(store, "runs", "--filter", 'attr(sys/notes) ~= "Figure"').stdout
    metrana.init("run", store=store, rewind_to_rl_step=-1, description="again").close()
    assert (invoke(store, "tag", "run").stdout, invoke(store, "note", "run").stdout) == (
        "a\nb\nc\n",
        "Figure 2\n'; --\n",
    )
    metrana.set_notes("run", "", store=store)
    assert invoke(store, "note", "run").stdout == ""
    assert "no run 'rnu'" in invoke(store, "tag", "rnu", "a").stderr


def test_through_a_server_only_the_owner_sets_them_and_a_reader_may_watch(file, team_servers, hook):
    tokens = [served.new_token(file, *who) for who in (("ada",), ("bob",), ("ada", "read"))]
    url = team_servers.url_of(file)
    ada, bob, reader = (served.with_token(url, token) for token in tokens)
    metrana.init("run", store=ada).close("failed")
    metrana.tag_run("run", "mine", store=ada)
    metrana.set_notes("run", "mine", store=ada)
    for other in (bob, reader):
        for change in (metrana.tag_run, metrana.set_notes):
            with pytest.raises(metrana.MetranaError, match="refused"):
                change("run", "theirs", store=other)
    assert invoke(reader, "tag", "run").stdout == invoke(reader, "note", "run").stdout == "mine\n"
    assert look(reader, hook) == ["The run 'run' of project 'default' failed."]
