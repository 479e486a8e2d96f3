from tests.write.conftest import _runs_closed_afterwards, file  # noqa: F401
