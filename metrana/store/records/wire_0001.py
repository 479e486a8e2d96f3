"""Reading the batches that the first release spooled."""

from typing import Any

import numpy as np

from metrana.store.names import SERIES_SHIFT, NamedPoints, identity_from_json
from metrana.store.points import Points
from metrana.store.records.batch import Batch
from metrana.store.records.environment_attributes import EnvironmentAttributes
from metrana.store.records.episode_points import EpisodePoints
from metrana.store.records.run_attributes import Descriptions, RunAttributes, Tags
from metrana.store.records.run_points import RunColumns, RunPoints
from metrana.store.records.step_points import StepPoints


def decode_0001(header: dict[str, Any], body: memoryview) -> Batch:
    """The body is three tables of six columns: steps, episodes and run-level points, each keyed by its first column."""
    numbers = np.frombuffer(body, "<i8").astype(np.int64)
    tables = (table.reshape(6, -1) for table in np.split(numbers, 6 * np.cumsum(header["lengths"][:2])))
    steps, episodes, run_points = ([*table[:5], table[5].view(np.float64)] for table in tables)
    episodes[2] = np.isin(episodes[0], header["numbered"]).astype(np.int64)

    series = list(map(identity_from_json, header["series"]))
    environments = {name: index for index, name in enumerate(dict.fromkeys(row[2] for row in header["streams"]))}
    codes = {key: index << SERIES_SHIFT | environments[name] for key, index, name in header["streams"]}
    run_series = {key: index for index, (key, _) in enumerate(header["run_series"])}
    for table, lookup in ((steps, codes), (episodes, codes), (run_points, run_series)):
        table[0] = np.fromiter(map(lookup.__getitem__, table[0].tolist()), np.int64)
    return Batch(
        StepPoints(NamedPoints(series, list(environments), Points(*steps))),
        EpisodePoints.of_points(NamedPoints(series, list(environments), Points(*episodes))),
        RunPoints([identity_from_json(fields) for _, fields in header["run_series"]], RunColumns(*run_points)),
        EnvironmentAttributes.of_rows(header["environment_attributes"]),
        RunAttributes.decode(header["run_attributes"], ()),
        Tags.decode(header["tags"], ()),
        Descriptions.decode(header["descriptions"].items(), ()),
    )
