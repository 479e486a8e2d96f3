import subprocess
import sys

import pytest

from metrana.query import QueryClient, RLStepRange
from metrana.store.formats.revisions import revision_of
from tests.explain import runs
from tests.support.first_release import first_release_environment

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore::metrana.query.NonFiniteWarning")
def test_a_store_of_the_first_release_gives_the_same_explanations(store, tmp_path, walker, found):
    subprocess.run([sys.executable, runs.__file__, store], cwd=tmp_path, env=first_release_environment(), check=True)
    narrowed = {"at": RLStepRange(28, 31), "filter": 'attr(terrain) == "stairs"'}
    with QueryClient(store) as old:
        assert old.explain("walker").to_dict() == found.to_dict()
        assert old.explain("walker", **narrowed).to_dict() == walker.explain("walker", **narrowed).to_dict()
        assert 0.4 < old.find_changes("walker", max_episodes=1000).attrs["episodes"] / 1920 < 0.6
        with old.engine.connect() as connection:
            assert revision_of(connection) == "0001"
