"""The episode engine: from blocks of steps to numbered steps, episode results, traces and `total_env_steps`.

A writer has one engine. `log_rollout` and every adapter hand their steps to it as a `StepBlock`. Calls that number
their own steps or episodes, and text and video, agree with it through `Calls` and `calls.streams.progress`.
"""
