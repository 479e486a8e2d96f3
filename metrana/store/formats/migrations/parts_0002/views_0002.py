"""The `metrana_*` views of format 0002, through which any SQL tool can read a store. Their columns are public."""

import sqlalchemy as sa

_NOW_MILLIS = {
    "sqlite": "CAST(strftime('%s', 'now') AS INTEGER) * 1000",
    "postgresql": "CAST(EXTRACT(EPOCH FROM now()) * 1000 AS BIGINT)",
}

_RUN = "r.id AS run_id, r.workspace, r.project, r.name AS run"

# Labels are compact JSON, in which this text can only be a key. SQLite may lack JSON functions, and its LIKE
# ignores case.
_SERIES = """s.metric, s.labels,
    CASE WHEN replace(replace(s.labels, '{"evaluation":', ''), ',"evaluation":', '') = s.labels THEN 0 ELSE 1 END
        AS evaluation"""

_ATTRIBUTE = """a.path, a.kind,
    CASE WHEN a.kind IN ('int', 'bool') THEN a.int_value END AS int_value,
    a.float_value,
    CASE WHEN a.kind IN ('string', 'string_set') THEN a.text_value END AS text_value,
    CASE WHEN a.kind = 'timestamp' THEN a.int_value / 1000 END AS timestamp_value"""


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
        "metrana_environment_attributes": f"""
            SELECT {_RUN}, e.name AS environment_id, a.episode AS from_episode, a.until_episode, {_ATTRIBUTE}
            FROM mt_runs r
            JOIN mt_environments e ON e.run_id = r.id
            JOIN mt_environment_attributes a ON a.environment_id = e.id
            WHERE a.kind IS NOT NULL AND a.episode < a.until_episode""",
        "metrana_run_points": f"""
            SELECT {_RUN}, {_SERIES}, p.step, p.timestamp, p.value
            FROM mt_runs r JOIN mt_series s ON s.run_id = r.id JOIN mt_run_points p ON p.series_id = s.id""",
        "metrana_episode_results": f"""
            SELECT {_RUN}, {_SERIES}, e.name AS environment_id, p.episode, p.rl_step, p.timestamp, p.value
            FROM mt_runs r
            JOIN mt_series s ON s.run_id = r.id
            JOIN mt_episode_points p ON p.series_id = s.id
            JOIN mt_environments e ON e.id = p.environment_id""",
    }


def drop_views(connection: sa.Connection) -> None:
    for name in _definitions(connection.dialect.name):
        connection.exec_driver_sql(f"DROP VIEW IF EXISTS {name}")


def create_views(connection: sa.Connection) -> None:
    for name, query in _definitions(connection.dialect.name).items():
        connection.exec_driver_sql(f"CREATE VIEW {name} AS {query}")
