"""The roles that checks ask for, and the names under which trainers log them."""

import re
from collections.abc import Collection, Mapping

from metrana.model.errors import QueryValueError, suggest
from metrana.read import checks

# For each role, names in order of preference. A name stands for any series that ends with it after a slash, in any
# case. A leading minus marks a series that holds the negative of its role.
ROLES: dict[str, tuple[str, ...]] = {
    "return": (
        *("episode_reward", "episodic_return", "ep_rew_mean", "episode_return_mean", "episode_reward_mean"),
        *("episode_return", "actor/episode_return/mean", "train/mean_reward", "training/mean_reward"),
        *("rewards/step", "critic/score/mean", "train/reward"),
    ),
    "success": (
        *("is_success", "success", "episode_success", "solved", "goal_reached", "reached_goal", "success_rate"),
        *("is_correct", "correct"),
    ),
    "length": ("episode_length",),
    "truncated": ("episode_truncated",),
    "kl": (
        *("approx_kl", "approxkl", "kl_approx", "approxkl_avg", "approx_kl_div", "mean_kl_loss", "ppo_kl", "policy_kl"),
        *("mean_kl", "kl_mean", "kl_divergence", "kl_div", "kl"),
    ),
    "reference_kl": ("train/kl", "objective/kl", "actor/kl_loss", "ref_kl", "reference_kl", "kl_to_reference"),
    "clip_fraction": ("clip_fraction", "clipfrac", "clip_frac", "pg_clipfrac", "clip_ratio/region_mean"),
    "gradient_norm": (
        *("grad_norm", "gradient_norm", "grad_gnorm", "gradients_default_optimizer_global_norm"),
        *("actor_grad_norm", "policy_grad_norm", "gradnorm"),
    ),
    "learning_rate": (
        *("learning_rate", "lr", "default_optimizer_learning_rate", "cur_lr"),
        *("actor_lr", "policy_lr", "actor_learning_rate", "last_lr"),
    ),
    "entropy": ("-train/entropy_loss", "entropy", "policy_entropy", "dist_entropy", "mean_entropy", "entropy_mean"),
    "action_std": (
        *("train/std", "mean_noise_std", "policy/mean_std", "mean_policy_std", "action_std", "policy_std"),
        *("policy/std", "actor/std"),
    ),
    "exploration": ("exploration_rate", "epsilon", "exploration_epsilon", "cur_epsilon", "eps"),
    "value_loss": (
        *("value_loss", "vf_loss_unclipped", "vf_loss", "v_loss", "loss/value_function", "loss/value", "loss/critic"),
        *("critic_loss", "loss_critic", "critic/loss", "td_loss", "qf_loss", "qf1_loss", "q_loss", "q1_loss"),
        "losses/c_loss",
    ),
    "value": (
        *("q_values", "qf1_values", "q_mean", "qf_mean", "mean_q", "avg_q", "q_value", "q_max", "max_q"),
        *("value_mean", "mean_value", "values/mean", "value", "-train/actor_loss"),
    ),
    "explained_variance": ("explained_variance", "explained_var", "vf_explained_var"),
    "policy_loss": (
        *("policy_gradient_loss", "policy_loss", "pg_loss", "loss/surrogate", "loss_objective", "actor_loss"),
        *("losses/a_loss", "loss"),
    ),
    "normaliser_count": ("normaliser/count", "normalizer/count", "obs_rms/count"),
    "group_spread": ("group_reward_std",),
    "equal_groups": ("frac_reward_zero_std",),
    "completion_length": ("completion_length", "completions/mean_length", "response_length/mean"),
    "cut_off": ("completions/clipped_ratio", "response_length/clip_ratio"),
}
TERMS = "terms/"
# A reward term with one of these words in its name stands for success.
_GOAL_WORDS = re.compile(r"success|goal|correct|accura|solved|exact|finish|\bwin\b|\bpass|\btask\b", re.IGNORECASE)
_SHAPING_WORDS = re.compile(r"dist|prox|near|toward|progress|shap|track|penalt|format|head|error", re.IGNORECASE)
_CURRICULUM = re.compile(r"curricul|difficult|(^|[/_])(level|stage)s?($|[/_])", re.IGNORECASE)


def may_set_the_task(name: str) -> bool:
    return bool(_CURRICULUM.search(name))


def stands_for_success(term: str) -> bool:
    words = term.replace("_", " ")
    return bool(_GOAL_WORDS.search(words)) and not _SHAPING_WORDS.search(words)


def checked(signals: object) -> dict[str, str]:
    """The `signals` argument."""
    if signals is None:
        return {}
    if not isinstance(signals, Mapping):
        raise checks.wrong_type("signals", 'a mapping of roles to names, such as {"kl": "my/name"}', signals)
    for role in signals:
        if checks.text(role, "each role of signals") not in ROLES:
            raise QueryValueError(f"signals has no role {role!r}.{suggest(role, ROLES)} The roles: {', '.join(ROLES)}.")
    return {role: checks.text(name, f"signals[{role!r}]") for role, name in signals.items()}


def assign(metrics: Collection[str], given: Mapping[str, str]) -> dict[str, dict[str, int]]:
    """For each role that these metrics fill, their names and signs. Several policies may each have one."""
    roles: dict[str, dict[str, int]] = {}
    for role, name in given.items():
        metric = name if name in metrics else name.removeprefix("-")
        known = (one for one in ROLES[role] if one.startswith("-") and _ends_with(metric, one[1:]))
        roles[role] = {metric: -1 if metric != name or any(known) else 1} if metric in metrics else {}
    taken = {metric for filled in roles.values() for metric in filled}
    free = sorted(one for one in metrics if one not in taken and not _is_of_no_role(one))
    # TRL's `train/kl` is not the `kl` of an update, so its role chooses first.
    for role in sorted(ROLES, key=lambda role: role != "reference_kl"):
        for name in ROLES[role] if role not in given else ():
            if matches := [metric for metric in free if _ends_with(metric, name.removeprefix("-"))]:
                roles[role] = dict.fromkeys(matches, -1 if name.startswith("-") else 1)
                free = [metric for metric in free if metric not in matches]
                break
    # SB3's DQN calls its TD error just `train/loss`.
    if "exploration" in roles and "value_loss" not in roles and "train/loss" in roles.get("policy_loss", ()):
        roles["value_loss"] = roles.pop("policy_loss")
    return {role: filled for role, filled in roles.items() if filled}


def _ends_with(metric: str, name: str) -> bool:
    return f"/{metric.lower()}".endswith(f"/{name}")


def _is_of_no_role(metric: str) -> bool:
    """A reward term, a figure of evaluation, or a copy on another axis."""
    return metric.startswith((TERMS, "unweighted/", "eval/", "evaluation/", "evaluator/", "by_timestep/", "script/"))
