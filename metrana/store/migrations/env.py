"""Alembic's entry point. `metrana.store.schema` supplies the connection, with its transaction open."""

from alembic import context

from metrana.store.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
