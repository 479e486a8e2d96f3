"""Steps that adapters gather one at a time, and that the writer takes in blocks.

A logging call at every step would show in training's time. So a recorder only appends to a `StepBacklog`,
which stacks them into blocks and hands those to the episode engine before every flush and read.
"""
