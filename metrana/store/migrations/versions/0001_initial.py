"""The first format."""

from alembic import op

from metrana.store import tables, views

revision = "0001"
down_revision = None


def upgrade() -> None:
    tables.metadata.create_all(op.get_bind())
    op.bulk_insert(tables.numbers, [{"n": n} for n in range(64)])
    views.create_views(op.get_bind())
