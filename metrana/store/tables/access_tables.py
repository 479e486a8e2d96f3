"""Who may use a team's server, and whose each run is."""

import sqlalchemy as sa

from metrana.store.tables.definitions import Id, Text, column, id_column, metadata

tokens = sa.Table(
    "mt_tokens",
    metadata,
    id_column(),
    column("digest", Text),  # SHA-256, which is enough for a secret that is random and long
    column("user_name", Text),
    column("role", Text),  # read, write or admin
    column("workspace", Text, null=True),  # NULL for all
    column("created_at", sa.BigInteger),
    column("revoked_at", sa.BigInteger, null=True),
    sa.UniqueConstraint("digest", name="mt_tokens_digest"),
    sqlite_autoincrement=True,
)

# A run that was made straight in the database has no row here.
run_owners = sa.Table("mt_run_owners", metadata, column("run_id", Id, key=True), column("user_name", Text))

# The user whose token first named each writer. Nobody else may send batches in its name.
writer_users = sa.Table(
    "mt_writer_users",
    metadata,
    column("run_id", Id, key=True),
    column("writer_uid", Text, key=True),
    column("user_name", Text),
)
