"""The libraries whose insides an adapter relies on, for want of a public hook, and the versions that fit."""

import importlib
import re

from metrana.model.errors import MetranaValidationError

# The first version that fits, and the first major version that has not been looked at.
_KNOWN = {"gymnasium": ((0, 28), 2), "stable_baselines3": ((2, 0), 3), "ray": ((2, 7), 3), "trl": ((1, 20), 2)}


def version_of(package: str) -> tuple[int, ...]:
    """The major and minor version."""
    return tuple(map(int, re.findall(r"\d+", importlib.import_module(package).__version__)[:2]))


def require_known_version(package: str, purpose: str) -> None:
    """Refuse a version in which `purpose`, such as "Recording RLlib", might silently record the wrong thing."""
    (major, minor), beyond = _KNOWN[package]
    if not (major, minor) <= version_of(package) < (beyond,):
        raise MetranaValidationError(
            f"{purpose} relies on the insides of {package} from {major}.{minor} to {beyond - 1}.x, and this is "
            f"{'.'.join(map(str, version_of(package)))}. Install one of those, or a newer metrana-sql."
        )
