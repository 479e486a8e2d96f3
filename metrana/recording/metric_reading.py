from metrana.recording.readings import Failed, MetricReader  # noqa: F401
