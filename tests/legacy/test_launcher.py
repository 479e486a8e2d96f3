"""`metrana run` with Gymnasium before 1.0."""

import pytest

from tests.launcher.test_environments import *  # noqa: F403

pytestmark = pytest.mark.legacy
