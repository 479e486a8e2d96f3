"""RLlib's hooks. Not public: users reach them through `metrana.callbacks` and Phantom's adapter.

`callback` is what RLlib calls. Beside the algorithm, `driver` follows the iterations, `resuming` picks the run, and
`groups` carries both to the runners. In each runner, `taps` sees the steps and `runner` records them.
"""
