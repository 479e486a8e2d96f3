"""Runs with planted faults, on which `explain` is scored."""
