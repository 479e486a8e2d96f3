from metrana.recording.values import VECTOR_INFO_KEYS as PLUMBING  # noqa: F401
from metrana.recording.values import look_up  # noqa: F401
