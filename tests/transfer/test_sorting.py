import numpy as np
import pytest

from metrana.transfer.chunks import join, new_chunk
from metrana.transfer.sorting import STREAM_ORDER, Sorter


@pytest.mark.parametrize("highest", [4, 50, 2**53])
def test_sorting_through_a_file_is_stable_and_keeps_equal_keys_together(tiny_chunks, highest):
    rng = np.random.default_rng(0)
    points = new_chunk(2000, {**{key: rng.integers(highest, size=2000) for key in STREAM_ORDER}, "line": range(2000)})
    staged = Sorter()
    for part in np.array_split(points, 90):
        staged.add(part)
    chunks = list(staged)

    assert join(chunks).tobytes() == points[np.lexsort([points[key] for key in reversed(STREAM_ORDER)])].tobytes()
    assert max(map(len, chunks)) < 200
    keys = [set(chunk[list(STREAM_ORDER)].tolist()) for chunk in chunks]
    assert sum(map(len, keys)) == len(set().union(*keys))
