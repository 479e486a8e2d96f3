"""The `metrana_*` views of format 0002, through which any SQL tool can read a store. Their columns are public."""

import sqlalchemy as sa

_NOW_MILLIS = {
    "sqlite": "CAST(strftime('%s', 'now') AS INTEGER) * 1000",
    "postgresql": "CAST(EXTRACT(EPOCH FROM now()) * 1000 AS BIGINT)",
}

_RUN = "r.id AS run_id, r.workspace, r.project, r.name AS run"

# Labels are compact JSON, in which this text can only be a key. SQLite may lack JSON functions, and its LIKE
# ignores case.
_EVALUATION = """CASE WHEN replace(replace(s.labels, '{"evaluation":', ''), ',"evaluation":', '') = s.labels
    THEN 0 ELSE 1 END"""
_SERIES = f"s.metric, s.labels, {_EVALUATION} AS evaluation"

_ATTRIBUTE = """a.path, a.kind,
    CASE WHEN a.kind IN ('int', 'bool') THEN a.int_value END AS int_value,
    a.float_value,
    CASE WHEN a.kind IN ('string', 'string_set') THEN a.text_value END AS text_value,
    CASE WHEN a.kind = 'timestamp' THEN a.int_value / 1000 END AS timestamp_value"""

_WHOLE = "coalesce(CAST(a.text AS BIGINT), CAST(a.number AS BIGINT))"

# Of an episode within a row of the episodes table. The division is exact, since DuckDB's does not round.
_INDEX = "(high.n * 64 + low.n)"
_SHIFT = f"({_INDEX} - {_INDEX} % x.stride) / x.stride * x.jump"
_LAST = "CASE WHEN x.last_step_at > x.last_result_at THEN x.last_step_at ELSE x.last_result_at END"


def _grown(name: str, stored: str) -> str:
    """An episode's end: what its row says, unless a series that is still in it has gone further."""
    return f"""coalesce(CASE WHEN x.growing = 1 THEN (
        SELECT max(t.{name}) FROM mt_streams t JOIN mt_series s ON s.id = t.series_id
        WHERE t.environment_id = e.id AND t.last_episode = x.episode + {_INDEX} AND t.{name} > {stored}
            AND s.scale = 'ENVIRONMENT_STEP' AND {_EVALUATION} = x.evaluation
    ) END, {stored})"""


def _definitions(dialect: str) -> dict[str, str]:
    return {
        "metrana_runs": f"""
            SELECT {_RUN}, r.experiment, r.description,
                CASE WHEN r.status = 'running' AND r.heartbeat_at < {_NOW_MILLIS[dialect]} - 120000
                    THEN 'crashed' ELSE r.status END AS status,
                r.created_at, r.heartbeat_at AS updated_at, r.sibling_of
            FROM mt_runs r""",
        "metrana_run_attributes": f"""
            SELECT {_RUN}, {_ATTRIBUTE}
            FROM mt_runs r JOIN mt_run_attributes a ON a.run_id = r.id
            WHERE a.kind IS NOT NULL""",
        "metrana_environments": f"""
            SELECT {_RUN}, e.name AS environment_id, e.latest_episode, e.latest_rl_step
            FROM mt_runs r JOIN mt_environments e ON e.run_id = r.id""",
        # Versions for evaluation alone show only where they are an environment's sole ones, so that none overlap.
        "metrana_environment_attributes": f"""
            SELECT {_RUN}, e.name AS environment_id, a.episode AS from_episode,
                coalesce((
                    SELECT min(b.episode) FROM mt_attribute_versions b
                    WHERE b.environment_id = a.environment_id AND b.path_number = a.path_number
                        AND b.episode > a.episode
                ), {2**62}) AS until_episode,
                p.path,
                CASE a.kind WHEN 0 THEN 'float' WHEN 1 THEN 'int' WHEN 2 THEN 'bool' WHEN 3 THEN 'timestamp'
                    WHEN 4 THEN 'string' ELSE 'string_set' END AS kind,
                CASE WHEN a.kind IN (1, 2) THEN {_WHOLE} END AS int_value,
                CASE WHEN a.kind <= 1 THEN a.number END AS float_value,
                CASE WHEN a.kind >= 4 THEN a.text END AS text_value,
                CASE WHEN a.kind = 3 THEN {_WHOLE} / 1000 END AS timestamp_value
            FROM mt_runs r
            JOIN mt_environments e ON e.run_id = r.id
            JOIN mt_attribute_paths p ON p.run_id = r.id
            JOIN mt_attribute_versions a ON a.environment_id = e.id AND a.path_number = p.number
            WHERE a.kind < 6 AND (p.evaluation = 0 OR NOT EXISTS (
                SELECT 1 FROM mt_attribute_paths q JOIN mt_attribute_versions b ON b.path_number = q.number
                WHERE q.run_id = r.id AND q.path = p.path AND q.evaluation = 0 AND b.environment_id = e.id
            ))""",
        "metrana_run_points": f"""
            SELECT {_RUN}, {_SERIES}, p.step, p.timestamp, p.value
            FROM mt_runs r JOIN mt_series s ON s.run_id = r.id JOIN mt_run_points p ON p.series_id = s.id""",
        "metrana_episode_results": f"""
            SELECT {_RUN}, {_SERIES}, e.name AS environment_id, p.episode, p.rl_step, p.timestamp,
                CASE c.slot {" ".join(f"WHEN {slot} THEN p.value{slot}" for slot in range(8))} END AS value
            FROM mt_runs r
            JOIN mt_series s ON s.run_id = r.id
            JOIN mt_result_columns c ON c.series_id = s.id
            JOIN mt_results p ON p.sheet_id = c.sheet_id AND ((p.slots >> c.slot) & 1) = 1
            JOIN mt_environments e ON e.id = p.environment_id""",
        "metrana_episodes": f"""
            SELECT {_RUN}, e.name AS environment_id, x.evaluation, x.episode + {_INDEX} AS episode,
                CASE WHEN x.first_step_at < 0 OR x.first_result_at BETWEEN 0 AND x.first_step_at
                    THEN x.first_result_at ELSE x.first_step_at END + {_SHIFT} AS first_rl_step,
                {_grown("last_rl_step", f"{_LAST} + {_SHIFT}")} AS last_rl_step,
                CASE WHEN x.first_step_at >= 0
                    THEN {_grown("last_env_step", "x.last_env_step")} - x.first_env_step + 1 END AS length,
                CASE WHEN x.first_result_at >= 0 THEN 1 ELSE 0 END AS completed
            FROM mt_runs r
            JOIN mt_environments e ON e.run_id = r.id
            JOIN mt_episodes x ON x.environment_id = e.id
            JOIN mt_numbers high ON high.n <= (x."count" - 1) / 64
            JOIN mt_numbers low ON low.n < x."count" - high.n * 64""",
    }


def drop_views(connection: sa.Connection) -> None:
    for name in _definitions(connection.dialect.name):
        connection.exec_driver_sql(f"DROP VIEW IF EXISTS {name}")


def create_views(connection: sa.Connection) -> None:
    for name, query in _definitions(connection.dialect.name).items():
        connection.exec_driver_sql(f"CREATE VIEW {name} AS {query}", execution_options={"no_parameters": True})
