"""Ways in which a made-up training goes wrong, or merely looks as if it did. Each says what its findings must be."""

import numpy as np

from tests.diagnose.runs import ENVIRONMENTS, ONSET, STEPS

CASES = {}


def case(*expected, has_peers=False):
    """Each expected finding is (severity, check, subject, from_rl_step), with None for any RL step."""

    def register(bend):
        CASES[bend.__name__] = bend, list(expected), has_peers
        return bend

    return register


@case(has_peers=True)
def healthy(run):
    pass


@case()
def entropy_falls_because_the_task_is_solved(run):
    run.signals["train/entropy_loss"] = -(1.4 - run.step / 8)


@case()
def harmless_resume(run):
    run.resumed_after = ONSET - 1


@case()
def full_force_is_best(run):
    run.action *= (1 + run.step[:, None, None, None]).astype(np.float32)


@case(("notice", "change", "episode_reward", ONSET))
def dip_that_passes(run):
    run.fail(slice(ONSET, ONSET + 5))


@case(("notice", "unstable_updates", "train/approx_kl", ONSET - 1))
def bad_update_that_is_overcome(run):
    run.signals["train/approx_kl"][ONSET - 1] = 0.4
    run.fail(slice(ONSET, ONSET + 5))


@case(("fault", "change", "episode_reward", ONSET))
def collapse_without_a_trace(run):
    run.fail(run.late)


@case(("fault", "unstable_updates", "train/learning_rate", ONSET - 1))
def one_huge_update(run):
    run.signals["train/learning_rate"] *= 1 + run.step / 3
    run.signals["train/approx_kl"][ONSET - 1] = 12.6
    run.signals["train/entropy_loss"][ONSET - 1 :] = 5
    run.fail(run.late)


@case(("fault", "unstable_updates", "train/learning_rate", 0), has_peers=True)
def tiny_learning_rate(run):
    run.signals["train/learning_rate"][:] = 1e-7
    run.signals["train/approx_kl"] *= 1e-6
    run.fail(run.step >= 0)


@case(("fault", "non_finite", "observation[1]", ONSET))
def nan_from_a_sensor(run):
    run.observation[ONSET:, 2, 4:, 1] = np.nan
    run.signals["train/value_loss"][ONSET:] = np.nan
    run.terms["goal"][ONSET + 1 :] = np.nan


@case(("notice", "non_finite", "train/explained_variance", 0))
def nan_by_design(run):
    run.signals["train/explained_variance"][:2] = np.nan


@case(("fault", "policy_collapse", "train/entropy_loss", None))
def entropy_vanishes_early(run):
    run.signals["train/entropy_loss"] = -(1.4 - run.step / 2)
    run.fail(run.step >= 3)
    run.results["is_success"][::4, 0] = 1


@case(("fault", "action_saturation", "train/std", None))
def spread_grows(run):
    run.signals["train/std"] = np.exp(run.step / 12)
    run.action *= run.signals["train/std"][:, None, None, None].astype(np.float32)
    run.fail(run.late)


@case(("fault", "action_saturation", "action[0]", 0))
def unscaled_actions(run):
    run.action *= 100
    run.fail(run.step >= 0)


@case(("fault", "observation", "observation[1]", ONSET))
def sensor_rescaled_in_some_episodes(run):
    hit = run.late[:, None] & (run.random.random((STEPS, ENVIRONMENTS)) < 0.2)
    hit[ONSET, 0] = True
    run.observation[hit, :, 1] *= 100
    run.fail(hit)


@case(("fault", "observation", "observation[2]", ONSET))
def sensor_stuck(run):
    run.observation[ONSET:, :, :, 2] = 0.25
    run.signals["train/approx_kl"][ONSET] = 0.8
    run.fail(run.late)


@case(("fault", "observation", "observation[0]", ONSET))
def sensor_shifted_in_two_environments(run):
    run.observation[ONSET:, :2, :, 0] += 6
    run.fail(np.s_[ONSET:, :2])


@case(("fault", "observation", "observation[0]", 0))
def one_environment_has_other_units(run):
    run.observation[:, 3, :, 0] *= 57.3
    run.fail(np.s_[:, 3])


@case(("fault", "observation", "observation[1]", 0), has_peers=True)
def sensor_unlike_the_peers(run):
    run.observation[..., 1] /= 100
    run.terms["goal"] /= 3


@case(("fault", "value_function", "train/value_loss", None))
def values_diverge(run):
    run.signals["train/value_loss"] *= np.exp(np.maximum(run.step - 10, 0) / 1.5)
    run.fail(run.late)


@case(("fault", "value_function", "train/explained_variance", 0), has_peers=True)
def values_never_fit(run):
    run.signals["train/explained_variance"] = run.random.normal(0, 0.02, STEPS)
    run.terms["goal"] /= 3


@case(("fault", "reward_hacking", "terms/proximity", None))
def proximity_pays_more_than_the_goal(run):
    taken = np.clip((run.step - 20) / 25, 0, 1)[:, None]
    run.terms["proximity"] += 300 * taken
    run.terms["goal"] *= 1 - 0.9 * taken
    run.results["is_success"] *= run.random.random((STEPS, ENVIRONMENTS)) > 0.92 * taken


@case(("fault", "no_signal", "is_success", 0), has_peers=True)
def goal_never_found(run):
    run.terms["goal"][:] = run.terms["proximity"][:] = run.results["is_success"][:] = 0


def _as_language_model(run):
    run.results["completion_length"] = run.random.integers(20, 40, (STEPS, ENVIRONMENTS)) * 1.0
    run.results["group_reward_std"] = run.random.uniform(0.1, 0.5, (STEPS, ENVIRONMENTS))
    del run.results["is_success"]
    run.terms["goal"] = run.random.normal(15, 3, (STEPS, ENVIRONMENTS))


@case(("fault", "no_signal", "episode_truncated", 0))
def completions_cut_off(run):
    _as_language_model(run)


@case(("fault", "no_signal", "group_reward_std", 0), ("notice", "time_limit", "episode_truncated", 0))
def groups_teach_nothing(run):
    _as_language_model(run)
    run.results["group_reward_std"][:] = 0
    run.is_truncated = False


@case(("fault", "weak_slice", "wind", 0))
def strong_wind_is_never_solved(run):
    run.fail(run.attributes["wind"] > 8)


@case(("notice", "weak_slice", "wind", None))
def strong_wind_is_merely_harder(run):
    run.terms["goal"][run.attributes["wind"] > 8] -= 100


@case(("notice", "time_limit", "episode_truncated", 0))
def fixed_horizon(run):
    run.is_truncated = False


@case(("fault", "time_limit", "episode_truncated", 0), has_peers=True)
def time_limit_as_termination(run):
    run.is_truncated = False
    run.terms["goal"] /= 2


@case(("fault", "resume", "normaliser/count", ONSET))
def normaliser_lost_at_resume(run):
    run.resumed_after = ONSET - 1
    run.signals["normaliser/count"][ONSET:] -= 80 * ONSET
    run.signals["train/approx_kl"][ONSET] = 0.9
    run.fail(slice(ONSET, ONSET + 10))


@case(("fault", "resume", "config/lr", ONSET))
def config_changed_at_resume(run):
    run.resumed_after, run.new_config = ONSET - 1, {"lr": 0.03}
    run.signals["train/learning_rate"][ONSET:] = 0.03
    run.fail(slice(ONSET + 1, None))


@case(("notice", "task_change", "attr(level)", ONSET))
def curriculum(run):
    run.attributes["level"] = np.repeat(1.0 + run.late[:, None], ENVIRONMENTS, axis=1)
    run.observation[ONSET:, :, :, 0] *= 10
    run.fail(run.late)


@case(("fault", "odd_run", "episode_reward", None), has_peers=True)
def learns_less_than_its_peers(run):
    run.terms["goal"] /= 3
    run.terms["other"] = run.terms.pop("goal")


@case(("fault", "unstable_updates", "train/learning_rate", ONSET))
def schedule_goes_below_zero(run):
    run.signals["train/learning_rate"] *= ONSET - 0.5 - run.step
    run.fail(slice(ONSET + 8, None))


@case(("fault", "observation", "observation[0]", 0))
def observation_is_never_replaced(run):
    run.observation[:] = run.observation[:, :, :1]
    run.fail(run.step >= 0)


@case(("fault", "reward_hacking", "terms/proximity", 0))
def failing_pays_from_the_start(run):
    run.results["is_success"] = 1.0 * (run.random.random((STEPS, ENVIRONMENTS)) < 0.15)
    run.terms["proximity"] += 100 * (1 - run.results["is_success"])


@case(("fault", "unstable_updates", "train/approx_kl", ONSET - 1))
def long_collapse_that_passes_at_the_very_end(run):
    run.signals["train/approx_kl"][ONSET - 1] = 0.4
    run.fail(slice(ONSET, STEPS - 3))


def _with_blind_critic(run):
    run.signals["train/entropy_loss"] = -(1.4 - run.step / 600)
    run.signals["train/explained_variance"] = run.random.normal(0, 0.02, STEPS)
    del run.results["is_success"]


@case(("fault", "value_function", "train/explained_variance", 0))
def blind_critic_and_worse_than_untrained(run):
    _with_blind_critic(run)
    run.terms["goal"] = run.random.normal(20, 8, (STEPS, ENVIRONMENTS)) - 3 * np.minimum(run.step, 5)[:, None]


@case(("notice", "value_function", "train/explained_variance", 0))
def blind_critic_on_a_task_that_may_be_too_hard(run):
    _with_blind_critic(run)
    run.terms["goal"] = np.tile(np.linspace(10, 30, ENVIRONMENTS), (STEPS, 1))
    run.terms["goal"] = run.random.permuted(run.terms["goal"], axis=1)


@case(("fault", "observation", "observation[0]", ONSET))
def mild_rescaling_that_precedes_a_bad_update(run):
    run.observation[ONSET:, :, :, 0] *= 12
    run.signals["train/approx_kl"][ONSET] = 4.5
    run.fail(slice(ONSET + 1, None))
