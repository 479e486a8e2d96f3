"""A scripted environment that needs no framework, and the episodes that a store must hold once it has been played.

The functions at the top are the script. They are plain arithmetic on `slot` (which environment), `episode`, `step` and
`agent`, so they take NumPy, torch and JAX arrays as well as integers. float32 holds all their values and sums exactly,
and a reward tells where it came from, so a value in the wrong place never equals the right one.

To test an adapter, build the framework's environment on `Scripted` or `ScriptedTeam`, train on it, and give `expected`
to `comparison.assert_stored`. An environment that cannot hold Python objects uses the functions, then `played`.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tests.conformance.comparison import Episode

AGENTS = ("red", "green", "blue")  # red stays to the end, green dies halfway, and blue joins after the first step


def length(slot, episode):
    return 1 + (2 * slot + 3 * episode + 3) % 5


def terminated(slot, episode, step):
    """Episodes take turns to terminate, to meet a time limit, and to do both at once."""
    return (step == length(slot, episode) - 1) & ((slot + episode) % 3 != 1)


def truncated(slot, episode, step):
    return (step == length(slot, episode) - 1) & ((slot + episode) % 3 != 0)


def terms(slot, episode, step, agent=0):
    return {"progress": 1024 * slot + 8 * episode + step + 1.0, "effort": -(1 + agent + 0 * step) / 8}


def reward(slot, episode, step, agent=0):
    return sum(terms(slot, episode, step, agent).values())


def energy(slot, episode, step, agent=0):
    """An entry of `info`."""
    return slot + episode / 4 + 3 * step + agent / 8


def height(slot, episode, step):
    """The environment's state after that step, for a metric to read. A reset sets it to -1."""
    return 2 * slot + episode + step / 2


def success(slot, episode, step, agent=0):
    """An entry of `info` at every step. An episode's result is that of its last."""
    return (slot + episode // 2 + step + agent) % 2 == 0


def level(slot, episode):
    """An attribute of the episode, which the reset's `info` has too."""
    return (slot + episode // 2) % 3


def observation(slot, episode, step, agent=0):
    """The three components that the action of `step` is chosen from. The final one has `step == length`."""
    return slot + agent / 8, episode + 0.0, step + 0.0


def last_step_of(slot, episode, agent):
    """Green is terminated at this step. The others' last step is the episode's."""
    return (length(slot, episode) - 1) // (1 + (agent == 1))


def options(**changes):
    """Recording options that ask for everything. An option that is set to None is left out."""
    everything = {
        "metrics": {"height": read_height},
        "info_keys": {"energy": "sum"},
        "env_attributes": read_level,
        "record": ["observation", "action"],
        "terms": "parts",
        "keep": "all",
        "strict": True,
    }
    return {name: value for name, value in (everything | changes).items() if value is not None}


def read_height(env):
    return env.height


def read_level(env, info):
    return {"level": env.level}


@dataclass
class Played:
    """What the script cannot know of an episode beforehand. Each list has an item for each step that was taken."""

    slot: int
    episode: int  # in the script; the store does not count episodes in which no step was taken
    rl_steps: list = field(default_factory=list)  # None where the test does not know
    actions: list = field(default_factory=list)  # in a team, dicts by agent

    @property
    def ended(self):
        return len(self.actions) == length(self.slot, self.episode)


class Scripted:
    """One environment with Gymnasium's `reset` and `step`.

    Args:
        structure: Turns the observation's float32 array into what the environment returns, such as a dict.

    Attributes:
        rl_step: Where the steps to come must be stored. The test keeps it current, or leaves it None.
        history: A `Played` for each reset.
    """

    def __init__(self, slot=0, structure=np.array, first_episode=0):
        self.slot, self.structure, self.episode = slot, structure, first_episode - 1
        self.rl_step, self.history = None, []
        self.height, self.level = -1.0, -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.steps = self.episode + 1, 0
        self.height, self.level = -1.0, level(self.slot, self.episode)
        self.history.append(Played(self.slot, self.episode))
        return self.observe(), {"level": self.level, "energy": -1.0}

    def step(self, action):
        at = self.advance(action)
        return self.observe(), reward(*at), bool(terminated(*at)), bool(truncated(*at)), info(*at)

    def observe(self, agent=0):
        return self.structure(np.array(observation(self.slot, self.episode, self.steps, agent), np.float32))

    def advance(self, action):
        assert not self.history[-1].ended, "the trainer stepped an episode that had ended"
        at, self.steps = (self.slot, self.episode, self.steps), self.steps + 1
        self.height = height(*at)
        self.history[-1].rl_steps.append(self.rl_step)
        self.history[-1].actions.append(_copied(action))
        return at


class ScriptedTeam(Scripted):
    """The same for agents that act at once, with dicts by agent as in PettingZoo's parallel API.

    Args:
        team: Which of `AGENTS` take part. Red always does.

    Attributes:
        agents: Those that act in the coming step.
    """

    def __init__(self, slot=0, structure=np.array, first_episode=0, team=AGENTS):
        super().__init__(slot, structure, first_episode)
        self.team, self.agents = team, []

    def reset(self, *, seed=None, options=None):
        _, reset_info = super().reset()
        self.agents = acting(self.team, self.slot, self.episode, 0)
        observations = {name: self.observe(AGENTS.index(name)) for name in self.agents}
        return observations, {name: dict(reset_info) for name in self.agents}

    def step(self, actions):
        """An agent that joins gets an observation, and nothing else until it has acted."""
        acted = {name: AGENTS.index(name) for name in self.agents}
        at = self.advance({name: actions[name] for name in acted})
        self.agents = acting(self.team, self.slot, self.episode, self.steps)
        died = {name: name not in self.agents and not self.history[-1].ended for name in acted}
        return (
            {name: self.observe(AGENTS.index(name)) for name in dict.fromkeys([*acted, *self.agents])},
            {name: reward(*at, agent) for name, agent in acted.items()},
            {name: died[name] or bool(terminated(*at)) for name in acted},
            {name: bool(truncated(*at)) for name in acted},
            {name: info(*at, agent) for name, agent in acted.items()},
        )


def info(slot, episode, step, agent=0):
    at = slot, episode, step, agent
    return {"energy": energy(*at), "parts": terms(*at), "is_success": success(*at), "note": "text"}


def acting(team, slot, episode, step):
    return [name for name in team if (name == "blue") <= step <= last_step_of(slot, episode, AGENTS.index(name))]


def played(slot, actions, rl_steps=None, first_episode=0):
    """The history of an environment that took these actions, and was reset whenever an episode ended."""
    env = Scripted(slot, first_episode=first_episode)
    for index, action in enumerate(actions):
        if not env.history or env.history[-1].ended:
            env.reset()
        env.rl_step = None if rl_steps is None else int(rl_steps[index])
        env.step(action)
    return env.history


def resumed(first, checkpoint, second):
    """The histories of a run that was rewound to the RL step `checkpoint` of `first`, and then played `second`."""
    joined = {}
    for env_id, history in first.items():
        sizes = [sum(rl_step <= checkpoint for rl_step in play.rl_steps) for play in history]
        kept = [
            Played(play.slot, play.episode, play.rl_steps[:size], play.actions[:size])
            for play, size in zip(history, sizes, strict=True)
        ]
        joined[env_id] = kept + second[env_id]
    return joined


def expected(histories, given, *, structure=np.array, policies=None, finals=True, bounds=None, successes=True):
    """The episodes that a store must hold, by environment id and number.

    Args:
        histories: By environment id, its `history`. For a resumed run, what `resumed` gives.
        given: What `options` returned. Of most options, only whether it is there counts.
        policies: By agent, its `policy` label.
        finals: Whether the framework shows the observation that ended an episode.
        bounds: By the name of an action or of its part, the least and the greatest value that its space allows.
        successes: Whether the environment passes on the script's `is_success`.
    """
    episodes = {}
    for position, (env_id, history) in enumerate(histories.items()):
        for number, play in enumerate(play for play in history if play.actions):
            episode = episodes[env_id, number] = _expected_episode(play, given, structure, policies or {}, finals)
            if play.ended and given.get("summaries", True):
                episode.summaries = _expected_summaries(play, structure, policies or {}, bounds or {})
            if not successes:
                episode.results = {name: one for name, one in episode.results.items() if "is_success" not in name}
            if (number + position) % given.get("step_every", 1):
                episode.steps, episode.traces, episode.final = {}, {}, {}
    return episodes


def _expected_episode(play, given, structure, policies, finals):
    slot, number = play.slot, play.episode
    steps, traces, final, sums = defaultdict(dict), defaultdict(dict), {}, defaultdict(float)
    recorded = given.get("record", ())

    def observed(step, agent):
        return _parts("observation", structure(np.array(observation(slot, number, step, agent), np.float32)), recorded)

    for step, actions in enumerate(play.actions):
        if "metrics" in given:
            steps["height"][step] = height(slot, number, step)
        for agent, labels, action in _by_agent(actions, policies):
            at = slot, number, step, agent
            steps[f"reward{labels}"][step] = reward(*at)
            sums[f"episode_reward{labels}"] += reward(*at)
            sums[f"is_success{labels}"] = success(*at)
            if "info_keys" in given:
                steps[f"info/energy{labels}"][step] = energy(*at)
                if isinstance(given["info_keys"], Mapping):
                    sums[f"info/energy{labels}"] += energy(*at)
            for term, value in terms(*at).items() if "terms" in given else ():
                traces[f"terms/{term}{labels}"][step] = value
                sums[f"terms/{term}{labels}"] += value
            for path, array in (observed(step, agent) | _parts("action", action, recorded)).items():
                traces[f"{path}{labels}"][step] = array
            if play.ended and finals:
                final |= {f"{path}{labels}": array for path, array in observed(step + 1, agent).items()}
    last = len(play.actions) - 1
    results = {**sums, "episode_length": last + 1, "episode_truncated": not terminated(slot, number, last)}
    if "metrics" in given:
        results["height"] = height(slot, number, last)
    return Episode(
        steps=dict(steps),
        results=results if play.ended else {},
        rl_steps=None if None in play.rl_steps else list(play.rl_steps),
        attributes={"level": level(slot, number)} if "env_attributes" in given else {},
        traces=dict(traces),
        final=final,
    )


def _expected_summaries(play, structure, policies, bounds):
    """Of each action, and of the observation that it was chosen from."""
    taken, summaries = defaultdict(list), {}
    for step, actions in enumerate(play.actions):
        for agent, labels, action in _by_agent(actions, policies):
            seen = structure(np.array(observation(play.slot, play.episode, step, agent), np.float32))
            for root, value in (("observation", seen), ("action", action)):
                for path, array in _parts(root, value, [root]).items():
                    taken[path, labels].append(array)
    for (path, labels), arrays in taken.items():
        steps = np.array(arrays, float)
        components = {f"{path}{list(at) or ''}": steps[(..., *at)] for at in np.ndindex(steps.shape[1:])}
        for name, values in ({path: steps} if steps.ndim > 3 else components).items():
            statistics = {"min": values.min(), "max": values.max(), "mean": values.mean()}
            if path.startswith("action"):
                statistics["std"] = values.std()
            if path in bounds:
                statistics["at_bound"] = np.mean((values <= bounds[path][0]) | (values >= bounds[path][1]))
            summaries |= {f"{name}/{statistic}{labels}": value for statistic, value in statistics.items()}
    return summaries


def _by_agent(actions, policies):
    """Each acting agent's number, labels and action."""
    if isinstance(actions, Mapping) and actions.keys() <= set(AGENTS):
        return [(AGENTS.index(name), labels_of(name, policies), action) for name, action in actions.items()]
    return [(0, "", actions)]


def labels_of(agent, policies):
    return f"{{agent={agent},policy={policies[agent]}}}" if agent in policies else f"{{agent={agent}}}"


def _parts(path, value, paths):
    """The numeric arrays in an observation or an action, by path, as far as `paths` name them."""
    if isinstance(value, Mapping | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {name: array for key, item in items for name, array in _parts(f"{path}/{key}", item, paths).items()}
    wanted = any(f"{path}/".startswith(f"{name}/") for name in paths)
    return {path: np.array(value)} if wanted and not isinstance(value, str) else {}


def _copied(action):
    if isinstance(action, Mapping):
        return {key: _copied(item) for key, item in action.items()}
    return tuple(map(_copied, action)) if isinstance(action, tuple) else np.array(action)
