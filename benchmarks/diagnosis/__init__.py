"""How often `diagnose` names the bug in a real training.

python -m benchmarks.diagnosis generate FOLDER    train what the folder lacks
python -m benchmarks.diagnosis score FOLDER       diagnose what it holds

To add trainings, put a module with a list `CASES` of `case.Case` in `seen/`, or in `unseen/` if you have not read the
checks. Move a module to `seen/` once a check has been tuned on it.
"""
