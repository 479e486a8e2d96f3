from tests.write.conftest import _runs_closed_afterwards, file, impatient, only_explicit_flushes, run  # noqa: F401
