"""Opening, resuming and ending a run."""
