"""What real config libraries and training loops hand over as attributes."""

import dataclasses
import enum
from argparse import Namespace
from decimal import Decimal
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import NamedTuple

import attrs
import ml_collections
import numpy as np
import pydantic
import pytest
from omegaconf import OmegaConf

from metrana import MetranaValidationError, MetranaWarning
from metrana.model.attributes import decode_attribute
from metrana.model.text import without_passwords
from metrana.write.calls.flattening import check_tags, flatten_attributes, flatten_config


def values(stored):
    return {
        path.removeprefix("config/"): decode_attribute(one.kind, one.int_value, one.text_value)
        for path, one in stored.items()
    }


class Pydantic(pydantic.BaseModel):
    lr: float
    sizes: list


@attrs.define
class Attrs:
    lr: float
    sizes: list


@dataclasses.dataclass
class Dataclass:
    lr: float
    sizes: list


class Named(NamedTuple):
    lr: float
    sizes: list


class Converts:
    def __init__(self, **entries):
        self._entries = entries

    def to_dict(self):
        return self._entries


class Plain:
    def __init__(self, lr, sizes):
        self.lr, self.sizes, self._hidden = lr, sizes, 1

    @property
    def costly(self):
        raise AssertionError("a property was read")


class Slots:
    __slots__ = ("lr", "sizes")

    def __init__(self, lr, sizes):
        self.lr, self.sizes = lr, sizes


MAKERS = {
    **{kind.__name__: kind for kind in (SimpleNamespace, Namespace, Pydantic, Attrs, Dataclass, Named)},
    **{kind.__name__: kind for kind in (Converts, Plain, Slots)},
    "OmegaConf": lambda **entries: OmegaConf.create(entries),
    "ConfigDict": lambda **entries: ml_collections.ConfigDict(entries),
    "FrozenConfigDict": lambda **entries: ml_collections.FrozenConfigDict(entries),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_config_object_gives_its_fields_whole_nested_and_in_a_list(name):
    config = MAKERS[name](lr=0.5, sizes=[64, 32])
    assert values(flatten_config(config)) == {"lr": 0.5, "sizes": "[64, 32]"}
    assert values(flatten_config({"net": config})) == {"net/lr": 0.5, "net/sizes": "[64, 32]"}
    assert values(flatten_config({"nets": [config]})) == {"nets": '[{"lr": 0.5, "sizes": [64, 32]}]'}


def test_a_config_of_nested_classes_gives_its_sections():
    class Base:
        seed = 1

        class terrain:
            friction = 0.8

    class Robot(Base):
        activation = dict

        def method(self):
            pass

    expected = {"seed": 1, "terrain/friction": 0.8, "activation": "<class 'dict'>"}
    assert values(flatten_config(Robot)) == values(flatten_config(Robot())) == expected


def test_the_numbers_of_every_array_library_stay_numbers():
    import jax
    import jax.numpy as jnp
    import torch

    given = {
        "jax": jnp.float32(9.75),
        "jax_half": jnp.asarray(1.5, dtype=jnp.bfloat16),
        "jax_scalar": np.asarray(jnp.asarray([1.5], dtype=jnp.bfloat16))[0],
        "jax_int": jnp.int32(3),
        "jax_bool": jnp.asarray(True),
        "torch": torch.tensor(2.5, dtype=torch.bfloat16, requires_grad=True),
        "long": np.longdouble(0.25),
        "decimal": Decimal("0.5"),
        "vector": jnp.arange(2, dtype=jnp.bfloat16),
        "path": PurePosixPath("a/b"),
        "choice": enum.Enum("Choice", "A").A,
    }
    expected = [9.75, 1.5, 1.5, 3, True, 2.5, 0.25, 0.5, "[0.0, 1.0]", "a/b", "Choice.A"]
    found = list(values(flatten_attributes(given)).values())
    assert found == expected and list(map(type, found)) == list(map(type, expected))
    assert flatten_attributes({"key": jax.random.key(0)})["key"].kind == "string"


def test_an_odd_object_becomes_text_and_costs_nothing_else():
    class Broken:
        def to_dict(self):
            raise RuntimeError

        def __str__(self):
            return "bro\0ken"

    loop = Plain(1.0, None)
    loop.sizes = loop
    large = Plain(1.0, {str(number): number for number in range(20_000)})
    given = {"broken": Broken(), "loop": loop, "large": large, "weights": np.zeros((2000, 2000)), "lr": 0.1}
    text = f"<{Plain.__module__}.Plain object>"
    assert values(flatten_attributes(given)) == {
        "broken": "bro\ufffdken",
        "loop/lr": 1.0,
        "loop/sizes": text,
        "large": text,
        "weights": "<ndarray of shape (2000, 2000)>",
        "lr": 0.1,
    }


def test_many_large_objects_do_not_use_up_a_calls_items():
    large = Plain(1.0, dict.fromkeys(range(20_000), 0))
    assert len(flatten_config({**dict.fromkeys(range(200), large), "lr": 0.1})) == 201


def test_an_entry_of_a_config_that_cannot_be_stored_is_named_and_left_out():
    config = OmegaConf.create({"lr": 0.1, "same": "${lr}", "missing": "???", "unknown": "${nowhere}"})
    with pytest.warns(MetranaWarning, match="'config/missing'.*'config/unknown'"):
        assert values(flatten_config(config)) == {"lr": 0.1, "same": 0.1}
    with pytest.warns(MetranaWarning, match="'config/nul'.*without NUL.*the limit is 512.*and 1 more"):
        odd = {"nul": "\0", "k" * 600: 1, "long": "x" * 1_000_001, "list": [0] * 2_000_000, "lr": 0.1}
        assert values(flatten_config(odd)) == {"lr": 0.1}


@pytest.mark.parametrize("config", [3, "a.yaml", [1], object(), np.ones(2)], ids=lambda config: type(config).__name__)
def test_a_config_with_no_fields_is_refused(config):
    with pytest.raises(MetranaValidationError, match="config must be a mapping"):
        flatten_config(config)


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://u:hunter2@h/d",
        "see postgresql+psycopg://u:hun/ter2@h:5432/d for more",
        "postgresql:/u:hunter2@h/d",
        "u:hunter2@h/d",
        "redis://:hunter2@h",
        "host=h user=u password=hunter2 dbname=d",
        "host=h password = 'a hunter2' dbname=d",
        "PGPASSWORD=hunter2 python train.py",
        "train.py --db-password hunter2 --seed 1",
        "{'password': 'hunter2'}",
    ],
)
def test_no_password_survives(text):
    given = {"text": text, "set": {text}, "list": [text], text: 1, "keys": [{text: 1}], "object": ValueError(text)}
    stored = flatten_attributes(given)
    assert len(stored) == len(given) and "ter2" not in repr([stored, check_tags(text)])


def test_a_value_under_the_name_password_is_hidden():
    given = {"db": {"Password": "hunter2", "use_password": True}, "hosts": [{"db_passwd": 1234}], "password_length": 8}
    given |= {"client": SimpleNamespace(api_key="k", eos_token="</s>")}
    assert values(flatten_attributes(given)) == {
        "client/api_key": "***",
        "client/eos_token": "</s>",
        "db/Password": "***",
        "db/use_password": True,
        "hosts": '[{"db_passwd": "***"}]',
        "password_length": 8,
    }


@pytest.mark.parametrize("text", ["me@example.org", "ubuntu:22.04@sha256:ab", "https://h:80/a@b", "guess the password"])
def test_text_with_no_password_is_unchanged(text):
    assert without_passwords(text) == text
