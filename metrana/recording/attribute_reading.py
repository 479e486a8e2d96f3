from metrana.recording.readings import read_batched_attributes  # noqa: F401
