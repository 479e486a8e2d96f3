"""Real parts that a test needs."""

import os

import pytest


def missing_part(message):
    """Skip on a developer's machine; in CI a missing part is a failure."""
    if os.environ.get("CI"):
        pytest.fail(message, pytrace=False)
    pytest.skip(message)
