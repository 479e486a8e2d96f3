"""The third format. It only adds tables, so a store of format 0002 can be read as it is."""

from metrana.store.formats.migrations.parts_0003 import (
    access_0003,
    histograms_0003,
    odd_results_0003,
    reach_0003,
    runs_0003,
    summaries_0003,
)

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    runs_0003.upgrade()
    access_0003.upgrade()
    summaries_0003.upgrade()
    histograms_0003.upgrade()
    reach_0003.upgrade()
    odd_results_0003.upgrade()
