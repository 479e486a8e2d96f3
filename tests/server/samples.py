"""Runs whose every number follows from a formula."""

import importlib
import pkgutil
from datetime import datetime, timezone
from pathlib import Path

import numpy as np

import metrana
from metrana.write.control import control_of

SCOPE = {"workspace": "my-workspace", "project": "control"}
NAMES = [f"env-{slot:02}" for slot in range(12)]
MOMENT = 1_700_000_000_123
LONG_IDS = [
    f"{'cluster/' * 5}{site}/{'rack/' * 8}{n}/{'shared-ending/' * 4}" for site in ("east", "west") for n in (1, 2)
]
HOSTILE = [
    '<img src=x onerror="document.title=`injected`">',
    "=1+1",
    'it\'s "quoted" \\ {a=b},%_&#é\u202e',
    "</script><script>document.title=`injected`</script>",
    "__proto__",
]


def panel_modules():
    """The modules of `panels/`, each with its visits."""
    modules = pkgutil.iter_modules([str(Path(__file__).with_name("panels"))])
    return [importlib.import_module(f"tests.server.panels.{module.name}") for module in modules]


def control_runs(store):
    """Episode e of slot s is at RL step e // 2, returns 100 + 10s + e / 4, and has rewards s + e + step / 4.

    Slot 11 stops after episode 150, the others after 203. Slot 10 has no map.
    """
    scope = {"store": store, "workspace_name": SCOPE["workspace"], "project_name": SCOPE["project"]}
    with metrana.init("ppo-seed3", **scope) as run:
        for slot, name in enumerate(NAMES):
            where = {} if slot == 10 else {"map": "maze-large" if slot % 2 else "open"}
            run.log_env_attributes(name, {"config": {**where, "difficulty": slot % 4}}, episode=0)
        run.log_env_attributes("env-07", {"config/difficulty": 2}, episode=100)
        run.log_env_attributes("env-07", {"config/difficulty": 9}, episode=202)
        start = datetime(2025, 1, 2, 3, 4, 5, tzinfo=timezone.utc)
        kinds = {"on": True, "seed": 2**62 + 1, "tags": {"b", "a"}, "start": start, "deep": {"drag": -np.inf}}
        run.log_env_attributes("env-00", {"kinds": kinds, "note": "top"}, episode=0)
        for episode in range(204):
            slots = np.arange(12 if episode <= 150 else 11)
            place = {"rl_step": episode // 2, "episode": episode, "env_id": NAMES[: len(slots)], "timestamp": MOMENT}
            run.log_rl_environment_step("reward", slots[:, None] + episode + np.arange(4) / 4, **place)
            run.log_rl_episode("episode_return", 100 + 10 * slots + episode / 4, **place)
            run.log_rl_episode("episode_length", np.full(len(slots), 4), **place)
    with metrana.init("odd", **scope) as run:
        run.log_env_attributes("a", {"other/size": 1.5})
        values, steps = [1, 3, np.nan, np.inf, 5, -np.inf], [10, 11, 12, 13, 18, 19]
        run.log_rl_environment_step("info/x", values, 0, episode=0, env_step=steps, env_id="a", labels={"agent": "p"})
        run.log_rl_environment_step("info/deep/y", [1, 2], 0, episode=None, env_id="b")
    with metrana.init("plain", **scope) as run:
        run.log("loss", 1.0)


def log_update(run, update, environments=30):
    """Each environment has one episode an update: eight rewards of 1 + update / 8, and so a return of 8 + update."""
    rewards = np.full((environments, 8), 1 + update / 8)
    speeds = np.tile(np.arange(8.0), (environments, 1))
    if update == 9 and environments > 17:
        rewards[17, 5] -= 300
    if update == 12 and environments > 17:
        speeds[3, 2], speeds[3, 6] = np.nan, np.inf
    place = {"rl_step": update, "episode": update, "env_id": [f"env-{slot}" for slot in range(environments)]}
    run.log_rl_environment_step({"reward": rewards, "speed": speeds}, None, **place)
    run.log_rl_episode("episode_reward", rewards.sum(axis=1), **place)
    run.log({"loss": 1 / (1 + update), "total_env_steps": (update + 1) * rewards.size}, step=update)


def portal_runs(store):
    """In `walk`, env-17 loses 300 at step 5 of episode 9, on ice."""
    with metrana.init("short", store=store, config={"lr": 0.2}, experiment_name="both") as run:
        for update in range(4):
            log_update(run, update, environments=2)
    with metrana.init("walk", store=store, config={"lr": 0.1}, experiment_name="both") as run:
        for slot in range(30):
            run.log_env_attributes(f"env-{slot}", {"floor": "grass"}, episode=0)
        run.log_env_attributes("env-17", {"floor": "ice"}, episode=9)
        run.log_env_attributes("env-17", {"floor": "grass"}, episode=10)
        for update in range(16):
            log_update(run, update)
        run.log_rl_environment_step("reward", [500, 277], 15, episode=0, env_id="eval-0", evaluation=True)
        run.log_rl_episode("episode_reward", 777, 15, episode=0, env_id="eval-0", evaluation=True)
    with metrana.init("wide", store=store, project_name="wide") as run:
        values = np.random.default_rng(0).normal(size=(2000, 8))
        values[1234, 5] = -40
        for update in range(8):
            run.log_rl_episode("score", values[:, update], update, env_id=[f"env-{slot}" for slot in range(2000)])
    with metrana.init("stream", store=store, project_name="other") as run:
        run.log_rl_environment_step("price", [3, 5, 7], 2, episode=None, env_id="market")
        control_of(run).describe("price", "Of the last trade")
    with metrana.init("supervised", store=store, project_name="other") as run:
        run.log("loss", [3.0, 2.0])
    with metrana.init(HOSTILE[0], store=store, project_name="hostile", experiment_name=HOSTILE[3]) as run:
        run.log_config(dict.fromkeys(HOSTILE, HOSTILE[0]))
        for name in HOSTILE:
            run.log(name, 1.0)
            run.log_env_attributes(name, dict.fromkeys(HOSTILE, name), episode=0)
            run.log_rl_environment_step(HOSTILE[0], [1, np.nan], 0, episode=0, env_id=name, labels={"k": HOSTILE[3]})
            run.log_rl_episode(HOSTILE[2], -5.0, 0, episode=0, env_id=name)


def misleading_runs(store):
    """Runs of the kinds that a plain curve or table gets wrong."""
    for log in (_dip, _duel, _shared, _crowded, _sensed, _endless, _long, _filmed, _language):
        with metrana.init(log.__name__.lstrip("_"), store=store, project_name="real") as run:
            log(run)
    # The good runs gain 2 an RL step and the poor ones 1, but good-0 stops early and good-1 logs nothing.
    for experiment, gain in (("good", 2), ("poor", 1)):
        for seed in range(7):
            name, options = f"{experiment}-{seed}", {"experiment_name": experiment, "config": {"seed": 10**6 + seed}}
            with metrana.init(name, store=store, project_name="sweep", **options) as run:
                for step in range({"good-0": 3, "good-1": 0}.get(name, 10)):
                    run.log_rl_episode("episode_reward", gain * step, step, episode=step)
                    run.log("score", 100 + seed, step=step, labels={"evaluation": "true"})


def _dip(run):
    """Two episodes an RL step. Episodes 40 to 52 of env-3 and env-5 lose 10, so RL step 26 has one of each kind."""
    ids, noise = [f"env-{slot}" for slot in range(12)], np.random.default_rng(0).normal(0, 0.5, (64, 12))
    run.log_env_attributes(ids, {"mass": np.arange(12) + 0.5, "seed": np.arange(12) + 1_234_567}, episode=0)
    for episode in range(64):
        step, faulty = episode // 2, np.isin(np.arange(12), [3, 5]) & (40 <= episode <= 52)
        run.log_env_attributes(ids, {"firmware": np.where(faulty, "beta", "stable")}, episode=episode)
        run.log_rl_episode("episode_reward", 10 + noise[episode] - 10 * faulty, step, episode=episode, env_id=ids)
        if episode % 2:
            run.log({"train/loss": {5: -500, 10: 1000}.get(step, step or 1), "eval/score": step}, step=1000 * step)


def _duel(run):
    for step in range(4):
        for agent, sign in (("red", 1), ("blue", -1)):
            place = {"episode": step, "env_id": ["a", "b"], "labels": {"agent": agent}}
            run.log_rl_episode("episode_reward", [sign * step] * 2, step, **place)


def _shared(run):
    """Evaluation uses the id env-0 too, and env-1 is half as quick as env-0."""
    for step in range(10):
        run.log_rl_episode("episode_reward", step, step, episode=step, env_id="env-0")
        if step % 2:
            run.log_rl_episode("episode_reward", step // 2, step, episode=step // 2, env_id="env-1")
    for episode in range(2):
        run.log_rl_episode("episode_reward", 70 + episode, 9, episode=episode, env_id="env-0", evaluation=True)


def _crowded(run):
    values = {f"series-{number:02}": [1, np.nan if number == 11 else 2] for number in range(12)}
    run.log_rl_environment_step(values, None, 0, episode=0, env_id="a")


def _sensed(run):
    """Twelve agents have traces, and in that of the last one component 17 fails from step 2 on."""
    for agent in range(12):
        seen = np.ones((4, 1, 40))
        seen[2:, 0, 17] = np.nan if agent == 11 else 1
        ends, labels = np.arange(4)[:, None] == 3, {"agent": f"a{agent:02}"}
        run.log_rollout(np.ones((4, 1)), ends, rl_step=0, time_axis=0, traces={"observation": seen}, labels=labels)


def _endless(run):
    run.log_rl_environment_step("dense", [10, 11, 12, 13, np.nan, 15], 0, episode=None, env_id="a")
    run.log_rl_environment_step("sparse", [-1, -2], 0, episode=None, env_step=[2, 5], env_id="a")


def _long(run):
    run.log_rl_episode("episode_reward", np.arange(len(LONG_IDS)), 0, episode=0, env_id=LONG_IDS)


def _filmed(run):
    steps = np.arange(10.0)[:, None]
    pixels = np.broadcast_to(10 * steps[..., None, None, None], (10, 1, 32, 32, 3)).astype(np.uint8)
    traces = {"pixels": pixels, "state": steps[..., None] * [1, 2]}
    run.log_rollout(steps, steps == 9, rl_step=0, time_axis=0, terms={"gain": 2 * steps, "cost": -steps}, traces=traces)
    run.log_video("camera", pixels[:, 0], env_id="env-0", episode=0, fps=10)
    for step, text in ((0, "start"), (5, HOSTILE[0])):
        run.log_text("said", text, env_id="env-0", episode=0, env_step=step)


def _language(run):
    ids = ["prompt-a", "prompt-b"]
    for step in range(7):
        for member in range(2):
            run.log_rollout([step + member, 10 + step + member], [True, True], rl_step=step, time_axis=None, env_id=ids)
            run.log_text("prompt", ["What is 1 + 1?", "Say <b>hi</b>"], env_id=ids)
            run.log_text("completion", [f"try {member} at {step}"] * 2, env_id=ids)
