import numpy as np
import pytest

from metrana.store.points import Points
from metrana.store.segments.cutting import MAX_SEGMENT_POINTS, cut, statistics
from metrana.store.segments.packing import pack_positions, pack_values, unpack
from metrana.store.tables import MAX_POSITIONS

ODD_VALUES = [np.nan, -np.nan, np.inf, -np.inf, -0.0, 1e308, 5e-324, 0.1]


def random_points(rng):
    rows = []
    for environment in range(3):
        episode_length, rollout = rng.choice([1, 2, 7, 400]), rng.choice([1, 4, 16, 300])
        jump, irregular = rng.choice([1, 1, 8]), rng.choice([0, 0.05])
        sameness, usual = rng.choice([0, 0.5, 0.95, 1]), rng.choice([0.0, 1.0, np.nan, 0.1])
        rare = [None, -0.0, 1.0][rng.integers(3)] if sameness else None
        pace, pause = rng.choice([1, 205, 70_000]), rng.choice([0, 254, 255, -900, 2**30])
        episode = env_step = rl_step = now = 0
        for index in range(1, rng.integers(2, 700)):
            value = rng.choice(ODD_VALUES) if rng.random() < irregular else float(rng.integers(-5, 5))
            value = usual if rng.random() < sameness else value if rare is None else rare
            rows.append((environment, episode, env_step, rl_step, now, value))
            now += rng.choice([0, 1, 300, -(2**40)]) if irregular else pace + (rng.random() < 0.05) * pause
            env_step += 1 + (rng.random() < irregular)
            if index % episode_length == 0 or rng.random() < irregular:
                episode, env_step = episode + jump, 0
            rl_step += jump * (index % rollout == 0) + (rng.random() < irregular)
    *positions, values = zip(*rows, strict=True)
    return Points(*(np.array(column, dtype=np.int64) for column in positions), np.array(values))


@pytest.mark.parametrize("dialect", ["sqlite", "postgresql"])
def test_points_survive_cutting_and_packing_bit_for_bit(dialect):
    for seed in range(60):
        points = random_points(np.random.default_rng(seed))
        starts = (np.diff(points.episode, prepend=-1) != 0) | (np.diff(points.stream, prepend=-1) != 0)
        first, columns = cut(points, starts)
        every = np.arange(len(first))
        columns.update(statistics(points.value, first, columns["size"]))
        blobs = pack_positions(points, first, columns, every)
        blobs.update(pack_values(points.value, first, columns["size"], every, dialect))
        names = ["environment_id", "episode", "env_step", "rl_step", "timestamp", "size", "stride", "jump"]
        values = [narrow or wide for narrow, wide in zip(blobs["values32"], blobs["values64"], strict=True)]
        fields = [columns[name] for name in [*names, "episode_span"]]
        rows = list(zip(*fields, blobs["time_deltas"], blobs["step_gaps"], values, strict=True))

        restored, _ = unpack(rows, dialect)

        assert [column.tobytes() for column in restored] == [column.tobytes() for column in points]
        assert columns["size"].max() <= MAX_SEGMENT_POINTS
        assert (columns["size"] // columns["stride"]).max() <= MAX_POSITIONS
        assert np.isfinite([columns["total"], columns["excess"], columns["m2"]]).all()
