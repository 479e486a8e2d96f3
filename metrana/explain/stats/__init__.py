"""The statistics of `explain` and `find_changes`: functions over arrays, which know nothing of a store.

From the bottom up:

- `population`: the episodes as arrays, and the clauses that select slices of them
- `forecasts`: the test of one statistic in a window against the trend of its history
- `sets`: the test of a set of environments, or of the values of an attribute that has many
- `periods`: a window with its history, and the values adjusted for known effects
- `candidates`: the search of a window for slices that are worth testing
- `affected`: whether all episodes changed, or only a part
- `verdicts`: the verdict on one window
- `screening`: the search of a run for windows that are worth a verdict
- `gradual`: slow declines, and the curvature of healthy learning curves
- `changes`: all changes of a run
- `level_shifts`: the changes of a run-level series

A *window* is the range of RL steps under test, and its *history* the episodes that it is compared with. A *bucket* is
one RL step, or a few neighbouring ones if they have few episodes. A *slice* is the episodes that pass some clauses.
A *place* is an index into a list, such as that of a category in its column's `levels`.
A *score* or `z` is a normal score: the number of standard deviations at which a normal variable has the same tail.
"""
