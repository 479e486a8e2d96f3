"""An index of the results that may not be finite."""

import sqlalchemy as sa
from alembic import op


def upgrade() -> None:
    is_odd = sa.text(" OR ".join(["bits IS NOT NULL", *(f"abs(value{slot}) > 1e308" for slot in range(8))]))
    op.create_index(
        "mt_results_odd", "mt_results", ["sheet_id", "timestamp"], sqlite_where=is_odd, postgresql_where=is_odd
    )
