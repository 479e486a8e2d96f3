"""The RLlib tests that apply to the old API stack, on the oldest supported Ray."""

import pytest

from tests.rllib.conftest import diary, sqlite_store  # noqa: F401

# isort: split
from tests.rllib.test_checkpoints import *  # noqa: F403
from tests.rllib.test_remote_runners import *  # noqa: F403
from tests.rllib.test_sampling import *  # noqa: F403
from tests.rllib.test_tune import test_concurrent_trials_are_runs_in_the_default_store_of_the_script  # noqa: F401

pytestmark = [pytest.mark.legacy, pytest.mark.training]


@pytest.fixture
def old_stack(ray_session):
    return True
