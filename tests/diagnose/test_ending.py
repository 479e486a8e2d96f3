"""Runs that ended on an exception, or too early to be judged."""

import contextlib

import numpy as np
import pytest

import metrana
from metrana.query import QueryClient


def fail(store, error, **options):
    with contextlib.suppress(Exception), metrana.init("a", store=store, **options) as run:
        run.log_rl_episode("episode_reward", 1.0, rl_step=7)
        raise error


@pytest.mark.parametrize(
    ("error", "check", "severity"),
    [
        (ValueError("Expected parameter loc, but found:\n" + "[0.5],\n" * 200 + "[nan]"), "non_finite", "fault"),
        (RuntimeError("The total norm for gradients is non-finite, so it cannot be clipped."), "non_finite", "fault"),
        (ValueError("array must not contain infs or NaNs."), "non_finite", "fault"),
        (ValueError("Box(-inf, inf) is not supported"), "exception", "notice"),
        (RuntimeError("cannot open runs/nan/model.pt, nan.pt or nanogpt"), "exception", "notice"),
        (KeyError("nan"), "exception", "notice"),
    ],
)
def test_the_exception_is_a_finding(tmp_path, error, check, severity):
    fail(store := str(tmp_path / "metrana.db"), error)
    (finding,) = QueryClient(store).diagnose("a").findings.itertuples()
    assert (finding.check, finding.severity, finding.from_rl_step) == (check, severity, 7)
    assert f"{type(error).__name__}: " in finding.text and len(finding.text) < 400


def test_a_password_is_not_kept(store):
    fail(store, OSError("no way to postgresql://me:sesame@db/runs"))
    with QueryClient(store) as client:
        assert client.fetch_events("a")["text"].tolist() == ["OSError: no way to postgresql://me:***@db/runs"]


def test_an_earlier_jobs_exception_is_not_blamed(store):
    fail(store, ValueError("NaN"))
    metrana.init("a", store=store, resume_strategy="allow").close("failed")
    with QueryClient(store) as client:
        assert client.diagnose("a").findings.empty


@pytest.mark.parametrize(("length", "has_fault"), [(15, False), (150, True)])
def test_the_first_dip_of_a_learner_of_values_is_no_fault(tmp_path, length, has_fault):
    store, noise = str(tmp_path / "metrana.db"), np.random.default_rng(0).normal(size=(40, 5))
    with metrana.init("a", store=store) as run:
        for step, level in enumerate([20] * 4 + [45] * 8 + [10] * 28):
            results = {"episode_reward": level + noise[step], "episode_length": [length] * 5}
            run.log_rl_episode(results, rl_step=step, episode=step, env_id=list("abcde"))
            run.log("losses/q_values", 5 + step / 40, step=step)
    found = QueryClient(store).diagnose("a")
    assert (found.has_fault, "too short to judge" in str(found)) == (has_fault, not has_fault)
