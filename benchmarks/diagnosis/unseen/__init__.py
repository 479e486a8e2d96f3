"""The held-out trainings, written without sight of the checks. Tuning a check on them voids their score."""
