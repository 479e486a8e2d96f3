"""Checks of the arguments that the routes share."""

from collections.abc import Mapping
from typing import Any

from metrana import Run
from metrana.model.errors import MetranaValidationError


def checked_run(run: Any) -> Run:
    if not isinstance(run, Run):
        raise MetranaValidationError(f"run must be what metrana.init returned, not {run!r}.")
    return run


def checked_policies(policies: Any) -> dict[Any, str]:
    if policies is None:
        return {}
    if not isinstance(policies, Mapping) or not all(isinstance(name, str) for name in policies.values()):
        raise MetranaValidationError(f"policies must map agent ids to policy names, not be {policies!r}.")
    return dict(policies)
