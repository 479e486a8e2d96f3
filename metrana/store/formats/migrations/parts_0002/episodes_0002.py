"""Episodes, their results, and attributes. The database does the conversion, so memory stays bounded."""

from collections import defaultdict
from typing import Any

import numpy as np
import sqlalchemy as sa
from alembic import op

from metrana.store.formats.migrations.progress import Progress

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_SLOTS = 8
_SEGMENTS_PER_FETCH = 2000
_FACTS = ("first_step_at", "last_step_at", "first_result_at", "last_result_at", "first_env_step", "last_env_step")
_GAPPED = (
    "environment_id",
    "evaluation",
    "episode",
    "first_step_at",
    "last_step_at",
    "first_env_step",
    "last_env_step",
)
_KINDS = ("float", "int", "bool", "timestamp", "string", "string_set")
_KIND = "CASE a.kind {} ELSE 6 END".format(" ".join(f"WHEN '{name}' THEN {n}" for n, name in enumerate(_KINDS)))
_EVALUATION = """CASE WHEN replace(replace(s.labels, '{"evaluation":', ''), ',"evaluation":', '') = s.labels
    THEN 0 ELSE 1 END"""


def upgrade(progress: Progress) -> None:
    _create_tables()
    runs = op.get_bind().exec_driver_sql("SELECT id FROM mt_runs ORDER BY id").scalars().all()
    gapped = op.create_table("mt_gapped", *(sa.Column(name, sa.BigInteger) for name in _GAPPED))
    for run_id in progress(runs, "Listing episodes"):
        _list_episodes(run_id, gapped)
    for sheet in progress(_sheets(), "Packing episode results"):
        _pack_results(*sheet)
    for run_id in progress(runs, "Packing attributes"):
        _pack_attributes(run_id)
    op.create_index("mt_results_rl_step", "mt_results", ["sheet_id", "rl_step"])
    for name in ("mt_gapped", "mt_episode_points", "mt_environment_attributes"):
        op.drop_table(name)


def _run(statement: str) -> Any:
    return op.get_bind().exec_driver_sql(statement)


def _columns(type_: Any, *names: str, key: bool = False, null: bool = False) -> list[sa.Column[Any]]:
    return [sa.Column(name, type_, primary_key=key, nullable=null, autoincrement=False) for name in names]


def _version_columns(*, key: bool) -> list[sa.Column[Any]]:
    return [
        *_columns(_ID, "environment_id", key=key),
        *_columns(sa.Integer, "path_number", key=key),
        *_columns(sa.BigInteger, "episode", key=key),
        *_columns(sa.BigInteger, "rl_step", "logged_after"),
        *_columns(sa.SmallInteger, "kind"),
        *_columns(sa.Double, "number", null=True),
        *_columns(_TEXT, "text", null=True),
    ]


def _create_tables() -> None:
    op.create_table(
        "mt_episodes",
        *_columns(_ID, "environment_id", key=True),
        *_columns(sa.SmallInteger, "evaluation", key=True),
        *_columns(sa.BigInteger, "episode", key=True),
        *_columns(sa.Integer, "count", "stride"),
        *_columns(sa.BigInteger, "jump", *_FACTS),
        *_columns(sa.SmallInteger, "growing"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "mt_episode_counts",
        *_columns(_ID, "run_id", key=True),
        *_columns(sa.SmallInteger, "evaluation", key=True),
        *_columns(sa.BigInteger, "episodes", "completed"),
    )
    op.create_table(
        "mt_result_columns",
        *_columns(_ID, "series_id", key=True),
        *_columns(_ID, "run_id"),
        *_columns(sa.SmallInteger, "evaluation"),
        *_columns(_ID, "sheet_id"),
        *_columns(sa.SmallInteger, "slot"),
    )
    op.create_index("mt_result_columns_run", "mt_result_columns", ["run_id"])
    op.create_table(
        "mt_results",
        *_columns(_ID, "sheet_id", "environment_id", key=True),
        *_columns(sa.BigInteger, "episode", key=True),
        *_columns(sa.SmallInteger, "slots", key=True),
        *_columns(sa.BigInteger, "rl_step", "timestamp"),
        *_columns(sa.Double, *(f"value{slot}" for slot in range(_SLOTS)), null=True),
        *_columns(sa.BigInteger, "bits", null=True),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "mt_attribute_paths",
        *_columns(_ID, "run_id", key=True),
        *_columns(_TEXT, "path", key=True),
        *_columns(sa.SmallInteger, "evaluation", key=True),
        *_columns(sa.Integer, "number", "kinds"),
        *_columns(sa.BigInteger, "last_episode", "logged_since"),
    )
    op.create_table("mt_attribute_versions", *_version_columns(key=True), sqlite_with_rowid=False)
    op.create_table("mt_replaced_attributes", sa.Column("id", _ID, primary_key=True), *_version_columns(key=False))
    op.create_index("mt_replaced_attributes_environment", "mt_replaced_attributes", ["environment_id"])


def _list_episodes(run_id: int, gapped: sa.Table) -> None:
    """Each source gives rows of: environment, evaluation, episode, the facts in their order, and growing."""
    of_run = f"s.run_id = {run_id:d}"
    segments = f"mt_series s CROSS JOIN mt_segments g WHERE {of_run} AND g.series_id = s.id AND g.episode >= 0"
    _open_gapped_segments(segments, gapped)
    facts, none = ", ".join(_FACTS), "CAST(NULL AS BIGINT)"
    sources = f"""
        SELECT g.environment_id, {_EVALUATION} AS evaluation, g.episode, min(g.rl_step) AS first_step_at,
            max(g.rl_step + g.rl_span) AS last_step_at, {none} AS first_result_at, {none} AS last_result_at,
            min(g.env_step) AS first_env_step, max(g.env_step + g.size - 1) AS last_env_step, 0 AS growing
        FROM {segments} AND g.step_gaps IS NULL AND g.episode_span = 0 GROUP BY 1, 2, 3
        UNION ALL
        SELECT g.environment_id, {_EVALUATION}, g.episode + n.n * g.jump, g.rl_step, g.rl_step, NULL, NULL,
            g.env_step, g.env_step + g.stride - 1, 0
        FROM {segments.replace(" WHERE", " CROSS JOIN mt_numbers n WHERE")}
            AND g.step_gaps IS NULL AND g.episode_span > 0 AND n.n < g.size / g.stride
        UNION ALL
        SELECT environment_id, evaluation, episode, first_step_at, last_step_at, NULL, NULL, first_env_step,
            last_env_step, 0
        FROM mt_gapped
        UNION ALL
        SELECT p.environment_id, {_EVALUATION}, p.episode, NULL, NULL, p.rl_step, p.rl_step, NULL, NULL, 0
        FROM mt_series s CROSS JOIN mt_episode_points p WHERE {of_run} AND p.series_id = s.id
        UNION ALL
        SELECT t.environment_id, {_EVALUATION}, t.last_episode, NULL, NULL, NULL, NULL, NULL, NULL, 1
        FROM mt_environments e CROSS JOIN mt_streams t CROSS JOIN mt_series s
        WHERE e.run_id = {run_id:d} AND t.environment_id = e.id AND s.id = t.series_id
            AND s.scale = 'ENVIRONMENT_STEP' AND t.last_episode >= 0"""
    ends = ", ".join(f"coalesce({'min' if 'first' in name else 'max'}({name}), -1) AS {name}" for name in _FACTS)
    alike = f"environment_id, evaluation, {facts}, growing"
    # Among episodes that are alike, consecutive ones have the same difference from their rank.
    _run(f"""
        INSERT INTO mt_episodes (episode, "count", stride, jump, {alike})
        SELECT min(episode), count(*), count(*), 0, {alike} FROM (
            SELECT episode, {alike}, episode - row_number() OVER (PARTITION BY {alike} ORDER BY episode) AS island
            FROM (
                SELECT environment_id, evaluation, episode, {ends}, max(growing) AS growing
                FROM ({sources}) AS sources GROUP BY environment_id, evaluation, episode
            ) AS merged
        ) AS ranked GROUP BY {alike}, island, episode / 4096 ORDER BY environment_id, evaluation, 1""")
    _run(f"""
        INSERT INTO mt_episode_counts (run_id, evaluation, episodes, completed)
        SELECT {run_id:d}, x.evaluation, sum(x."count"), sum(CASE WHEN x.first_result_at >= 0 THEN x."count" ELSE 0 END)
        FROM mt_environments e CROSS JOIN mt_episodes x WHERE e.run_id = {run_id:d} AND x.environment_id = e.id
        GROUP BY x.evaluation""")


def _open_gapped_segments(segments: str, gapped: sa.Table) -> None:
    """SQL cannot read the env steps of a segment that has gaps: an integer for each point but the first."""
    connection = op.get_bind()
    connection.execute(sa.delete(gapped))
    statement = f"""SELECT g.environment_id, {_EVALUATION}, g.episode, g.rl_step, g.rl_span, g.env_step, g.size,
        CASE WHEN g.episode_span > 0 THEN g.stride ELSE g.size END, g.jump, g.step_gaps
        FROM {segments} AND g.step_gaps IS NOT NULL"""
    options = {"stream_results": True, "max_row_buffer": _SEGMENTS_PER_FETCH}
    with connection.exec_driver_sql(statement, execution_options=options) as found:
        for rows in found.partitions(_SEGMENTS_PER_FETCH):
            spans = []
            for *owner, episode, rl_step, rl_span, env_step, size, per_episode, jump, gaps in rows:
                skipped = np.append(0, np.frombuffer(gaps, f"<i{len(gaps) // (size - 1)}")).cumsum()
                steps = env_step + skipped.reshape(-1, per_episode) + np.arange(per_episode)
                for index, ends in enumerate(steps[:, [0, -1]].tolist()):
                    spans.append((*owner, episode + index * jump, rl_step, rl_step + rl_span, *ends))
            connection.execute(sa.insert(gapped), [dict(zip(_GAPPED, span, strict=True)) for span in spans])


def _sheets() -> list[tuple[int, int, list[int]]]:
    """Each has a run, whether it is for evaluation, and some series of that run with the same labels."""
    alike = defaultdict(list)
    found = _run(f"SELECT s.id, s.run_id, {_EVALUATION}, s.labels FROM mt_series s WHERE scale = 'EPISODE' ORDER BY id")
    for series_id, *key in found.all():
        alike[tuple(key)].append(series_id)
    return [(key[0], key[1], ids[at : at + _SLOTS]) for key, ids in alike.items() for at in range(0, len(ids), _SLOTS)]


def _pack_results(run_id: int, evaluation: int, series_ids: list[int]) -> None:
    slots = list(enumerate(series_ids))
    places = ", ".join(f"({own}, {run_id}, {evaluation}, {series_ids[0]}, {slot})" for slot, own in slots)
    _run(f"INSERT INTO mt_result_columns (series_id, run_id, evaluation, sheet_id, slot) VALUES {places}")
    _run(f"""
        INSERT INTO mt_results (sheet_id, environment_id, episode, slots, rl_step, "timestamp", bits,
            {", ".join(f"value{slot}" for slot, _ in slots)})
        SELECT {series_ids[0]}, environment_id, episode,
            sum(CASE series_id {" ".join(f"WHEN {own} THEN {1 << slot}" for slot, own in slots)} END),
            rl_step, "timestamp", max(bits),
            {", ".join(f"max(CASE series_id WHEN {own} THEN value END)" for own in series_ids)}
        FROM mt_episode_points WHERE series_id IN ({", ".join(map(str, series_ids))})
        GROUP BY environment_id, episode, rl_step, "timestamp", CASE WHEN bits IS NOT NULL THEN series_id END""")


def _pack_attributes(run_id: int) -> None:
    versions = "mt_environments e CROSS JOIN mt_environment_attributes a"
    of_run, holds = f"e.run_id = {run_id:d} AND a.environment_id = e.id", "a.until_episode > a.episode"
    _run(f"""
        INSERT INTO mt_attribute_paths (run_id, path, evaluation, number, kinds, last_episode, logged_since)
        SELECT {run_id:d}, a.path, 0, row_number() OVER (ORDER BY a.path) - 1,
            sum(DISTINCT CASE WHEN {holds} THEN 1 << ({_KIND}) ELSE 0 END), max(a.episode), min(a.logged_at)
        FROM {versions} WHERE {of_run} GROUP BY a.path""")
    for table, chosen, order in (
        ("mt_attribute_versions", holds, "1, 2, 3"),
        ("mt_replaced_attributes", f"NOT {holds}", "a.id"),
    ):
        _run(f"""
            INSERT INTO {table} (environment_id, path_number, episode, rl_step, logged_after, kind, number, text)
            SELECT e.id, p.number, a.episode, coalesce(a.rl_step, -1), a.logged_at - p.logged_since, {_KIND},
                CASE WHEN a.kind = 'float' THEN a.float_value + 0
                    ELSE CAST(coalesce(a.int_value, 0) AS DOUBLE PRECISION) END,
                CASE WHEN a.int_value NOT BETWEEN -{2**53} AND {2**53} THEN CAST(a.int_value AS TEXT)
                    WHEN a.kind <> 'float' OR a.text_value IN ('nan', '-0.0') THEN a.text_value END
            FROM {versions} CROSS JOIN mt_attribute_paths p
            WHERE {of_run} AND p.run_id = e.run_id AND p.path = a.path AND {chosen} ORDER BY {order}""")
