"""The tables of episodes, results and attributes, decoded row by row, with what every write must keep true of them."""

from collections import defaultdict
from types import SimpleNamespace

from metrana.model.attributes import UNSET, decode_attribute, unpack_attribute
from metrana.store import tables


def result_points(rows, series):
    """Each EPISODE point, in the order of its series, environment and episode. `rows(column, values)` reads a table."""
    places = rows(tables.result_columns.c.series_id, series)
    assert {place.series_id for place in places} == {key for key, row in series.items() if row.scale == "EPISODE"}
    points = {}
    for row in rows(tables.results.c.sheet_id, {place.sheet_id for place in places}):
        own = [place for place in places if place.sheet_id == row.sheet_id and row.slots >> place.slot & 1]
        assert row.slots == sum(1 << place.slot for place in own) > 0 and (row.bits is None or len(own) == 1)
        for place in own:
            key = place.series_id, row.environment_id, row.episode
            assert key not in points
            value = row._mapping[f"value{place.slot}"]
            points[key] = SimpleNamespace(**row._mapping, series_id=place.series_id, value=value)
    return [points[key] for key in sorted(points)]


def check_episodes(rows, run, environments, steps, results):
    """`steps` has (environment id, evaluation, one stream's points); `results` too, as (episode, rl_step)."""
    stepped, ended, tails = defaultdict(list), defaultdict(list), defaultdict(list)
    for *owner, points in steps:
        for episode, env_step, rl_step, _ in points:
            stepped[(*owner, episode)].append((rl_step, env_step))
        tails[(*owner, episode)].append((rl_step, env_step))
    for *owner, points in results:
        for episode, rl_step in points:
            ended[(*owner, episode)].append(rl_step)
    keys, counts = [], defaultdict(lambda: [0, 0])
    for row in rows(tables.episodes.c.environment_id, environments):
        assert 0 < row.count <= tables.MAX_POSITIONS**2 and row.count % row.stride == 0
        for index in range(row.count):
            keys.append(key := (row.environment_id, row.evaluation, row.episode + index))
            stored = row.first_step_at, row.last_step_at, row.first_result_at, row.last_result_at
            stored = [step + index // row.stride * row.jump * (step >= 0) for step in stored]
            assert stored[2:] == [min(ended.get(key, [-1])), max(ended.get(key, [-1]))], key
            assert row.growing == (key in tails), key
            rl_steps, env_steps = zip(*stepped.get(key, [(-1, -1)]), strict=True)
            ends = map(max, zip((stored[1], row.last_env_step), *tails.get(key, [(-1, -1)]), strict=True))
            assert [stored[0], *ends] == [min(rl_steps), max(rl_steps), max(env_steps)], key
            # A rewind does not make an episode forget where it began.
            assert row.first_env_step == min(env_steps) or (run.rewinds and 0 <= row.first_env_step < min(env_steps))
            counts[row.evaluation][0] += 1
            counts[row.evaluation][1] += key in ended
    assert keys == sorted(key for key in {*stepped, *ended} if key[2] != tables.NO_EPISODE)
    counted = rows(tables.episode_counts.c.run_id, [run.id])
    assert {row.evaluation: [row.episodes, row.completed] for row in counted} == counts


def attribute_versions(rows, run, environments):
    """For each (environment id, path, evaluation), the values by episode."""
    paths = {row.number: row for row in rows(tables.attribute_paths.c.run_id, [run.id])}
    assert sorted(paths) == list(range(len(paths)))
    versions, kinds = defaultdict(dict), defaultdict(set)
    holding = {tuple(row[:3]): row for row in rows(tables.attribute_versions.c.environment_id, environments)}
    for row in holding.values():
        path, value = paths[row.path_number], unpack_attribute(row.kind, row.number, row.text)
        assert row.episode <= path.last_episode
        kinds[path.number].add(row.kind)
        value = decode_attribute(value.kind, value.int_value, value.text_value)
        versions[row.environment_id, path.path, bool(path.evaluation)][row.episode] = value
    for number, path in paths.items():
        assert path.kinds & ~(1 << UNSET) == sum(1 << kind for kind in kinds[number] - {UNSET})
    for row in rows(tables.replaced_attributes.c.environment_id, environments):
        assert row.logged_after <= holding[tuple(row[1:4])].logged_after
    return dict(versions)
