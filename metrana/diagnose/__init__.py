"""Naming what broke a training: the result of `QueryClient.diagnose`, and what a check of your own needs."""

from metrana.diagnose.diagnosis import Diagnosis
from metrana.diagnose.finding import Check, Finding, Unchecked
from metrana.diagnose.run_data import RunData
from metrana.diagnose.series import Series

__all__ = ["Check", "Diagnosis", "Finding", "RunData", "Series", "Unchecked"]
