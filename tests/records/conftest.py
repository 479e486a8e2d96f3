from tests.offline.conftest import folder  # noqa: F401
from tests.write.conftest import _runs_closed_afterwards, file, impatient, only_explicit_flushes  # noqa: F401
