"""Alembic's entry point. `metrana.store.formats.revisions` supplies the connection, with its transaction open."""

from alembic import context

from metrana.store.formats.revisions import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
