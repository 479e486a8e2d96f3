"""The statistics of `explain` and `find_changes`: functions over arrays, which know nothing of a store."""
