"""The YAML configs that trainers leave beside their logs."""

from collections import OrderedDict

import pytest
import yaml

from metrana import MetranaWarning
from metrana.query import QueryClient
from metrana.transfer import Transferred, import_path
from tests.transfer.support import write

MONITOR = '#{"t_start": 1700000000}\nr,l,t\n1,10,1\n'


def config_of(store, run):
    with QueryClient(store) as client:
        attributes = client.list_run_attributes(run)
    return {path.removeprefix("config/"): value for path, value in attributes.items() if path.startswith("config/")}


@pytest.mark.filterwarnings("error::metrana.MetranaWarning")
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (  # RL Zoo
            {
                "CartPole-v1_1/CartPole-v1/args.yml": yaml.dump(OrderedDict(algo="ppo", seed=3)),
                "CartPole-v1_1/CartPole-v1/config.yml": yaml.dump(OrderedDict(gamma=0.98, kind=OrderedDict)),
            },
            {"algo": "ppo", "seed": 3, "gamma": 0.98, "kind": "collections.OrderedDict"},
        ),
        ({".hydra/config.yaml": "optim:\n  lr: 3e-4\nname: ${env}\n"}, {"optim/lr": 3e-4, "name": "${env}"}),
        ({"CartPole-v1_1/params/agent.yaml": "seed: 42\n"}, {"agent/seed": 42}),
        ({"CartPole-v1_1/config.YAML": "_wandb:\n  value: {}\nlr:\n  value: 0.1\n"}, {"lr": 0.1}),
    ],
)
def test_a_trainers_config_becomes_the_runs(database, tmp_path, files, expected):
    for name, text in {**files, "CartPole-v1_1/0.monitor.csv": MONITOR}.items():
        write(tmp_path / "logs" / name, text)
    import_path(tmp_path / "logs", store=database)
    assert config_of(database, "CartPole-v1_1") == expected


def test_a_python_object_in_a_config_is_read_as_data_and_never_built(database, tmp_path):
    write(tmp_path / "run" / "config.yaml", f"made: !!python/object/apply:os.mkdir ['{tmp_path / 'made'}']\nlr: 1\n")
    import_path(write(tmp_path / "run" / "monitor.csv", MONITOR), store=database)
    assert config_of(database, "run")["lr"] == 1
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("text", ["lr: [1\n", "- 1\n", "a: 1\n" * 300_000], ids=["invalid", "a list", "too large"])
def test_a_config_that_cannot_be_read_does_not_cost_the_log(database, tmp_path, text):
    write(tmp_path / "run" / "config.yaml", text)
    with pytest.warns(MetranaWarning, match=r"config\.yaml: the config is left out"):
        assert import_path(write(tmp_path / "run" / "monitor.csv", MONITOR), store=database) == [Transferred("run", 3)]
    assert config_of(database, "run") == {}
