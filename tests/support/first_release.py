"""The first release, as `scripts/install release` installs it, to be run in processes of its own."""

import os
from pathlib import Path

from tests.support.parts import missing_part

FOLDER = Path(__file__).parents[2] / ".venv-release"


def first_release_environment():
    """Environment variables under which `import metrana` gives the first release. Start Python outside the checkout."""
    if not (FOLDER / "metrana").is_dir():
        missing_part("The first release is not installed. Run `scripts/install release`.")
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")]))}
