"""The second format: episodes, compact attributes, and traces."""

from alembic import context, op

from metrana.store.formats.migrations.parts_0002 import episodes_0002, traces_0002, views_0002, writers_0002

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    # Every write of the first release begins by locking its run's row and reading this column. So this waits for the
    # writes under way, and makes each later one fail whole, which sends its batch to the spool.
    op.execute("ALTER TABLE mt_runs RENAME COLUMN generation TO cache_generation")
    views_0002.drop_views(op.get_bind())
    for part in (writers_0002, episodes_0002, traces_0002):
        part.upgrade(context.config.attributes["progress"])
    views_0002.create_views(op.get_bind())
