"""The RLlib tests that apply to the old API stack, on the oldest supported Ray."""

import pytest

from tests.conformance.test_rllib import *  # noqa: F403
from tests.rllib.configs import recording, tiny, trained, with_evaluation
from tests.rllib.conftest import diary, sqlite_store  # noqa: F401
from tests.rllib.oracle import Stored
from tests.rllib.test_checkpoints import *  # noqa: F403
from tests.rllib.test_remote_runners import *  # noqa: F403
from tests.rllib.test_sampling import *  # noqa: F403
from tests.rllib.test_tune import test_concurrent_trials_are_runs_in_the_default_store_of_the_script  # noqa: F401

pytestmark = [pytest.mark.legacy, pytest.mark.training]


@pytest.fixture
def old_stack(ray_session):
    return True


def test_asynchronous_evaluation(sqlite_store, old_stack):  # noqa: F811
    config = tiny(recording(sqlite_store), old_stack=old_stack, slots=1, length=5)
    trained(with_evaluation(config, runners=1, evaluation_duration=2, enable_async_evaluation=True), 2)

    steps = Stored(sqlite_store).steps_per_rl_step(evaluation=True)
    assert list(steps) == [1, 2]
    assert sum(steps.values()) >= 20
