"""The trainings that the checks may be tuned on."""
