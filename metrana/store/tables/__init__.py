"""The tables of a store. `docs/storage.md` gives the reasons for this layout."""

from metrana.store.tables.access_tables import *  # noqa: F403
from metrana.store.tables.definitions import *  # noqa: F403
from metrana.store.tables.episode_tables import *  # noqa: F403
from metrana.store.tables.histogram_tables import *  # noqa: F403
from metrana.store.tables.run_tables import *  # noqa: F403
from metrana.store.tables.step_tables import *  # noqa: F403
from metrana.store.tables.summary_tables import *  # noqa: F403
from metrana.store.tables.trace_tables import *  # noqa: F403
