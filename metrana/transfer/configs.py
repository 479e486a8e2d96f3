"""The settings that a trainer leaves beside its log, as the run's `config/` attributes."""

import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path

import yaml

from metrana.model.attributes import StoredAttribute
from metrana.transfer.files.text_files import json_objects, text_blocks
from metrana.transfer.problems import Place
from metrana.write.calls.flattening import flatten_attributes

Config = dict[str, StoredAttribute]

_YAML_NAMES = ("args", "hparams", "params", "config")  # where two have one key, the later wins
# YAML is parsed at about 1 MB in several seconds. A higher limit would let a data file hold up the import.
_LARGEST_YAML_BYTES = 1 << 20


def yaml_files(folder: Path, root: Path) -> dict[Path, str]:
    """The configs of the logs in a folder, each with the path of its attributes. `root` is what is being imported."""
    # RL Zoo has them in a folder named after the environment.
    zoo = [path.parent for path in folder.glob("*/args.yml") if path.with_name("config.yml").exists()]
    zoo = [inner for inner in zoo if folder.name.startswith(f"{inner.name}_")]
    names = [name + suffix for name in _YAML_NAMES for suffix in (".yml", ".yaml")]
    present = [{path.name.lower(): path for path in place.glob("*.[yY]*")} for place in (*zoo, folder)]
    files = {paths[name]: "config" for paths in present for name in names if name in paths}
    files |= {folder / "params" / f"{name}.yaml": f"config/{name}" for name in ("agent", "env")}  # Isaac Lab's
    # Hydra's is at the top of a job's folder, and the logs are often further down.
    above = [folder, *(parent for parent in folder.parents if parent.is_relative_to(root))]
    hydra = next(filter(Path.is_file, (parent / ".hydra" / "config.yaml" for parent in above)), None)
    return ({hydra: "config"} if hydra else {}) | {path: prefix for path, prefix in files.items() if path.is_file()}


def yaml_config(files: Mapping[Path, str], encoding: str | None) -> Config:
    config: Config = {}
    for path, prefix in files.items():
        config |= as_config(partial(_load_yaml, path, encoding), path, prefix)
    return config


def json_config(path: Path, encoding: str | None) -> Config:
    objects = json_objects(text_blocks(path, encoding, lambda _: None), Place(path))
    return as_config(lambda: next(objects, (0, {}))[1], path) if path.is_file() else {}


def as_config(load: Callable[[], object], path: Path, prefix: str = "config") -> Config:
    """A config that cannot be read never costs the log beside it."""
    try:
        if not isinstance(settings := load(), dict | None):
            raise ValueError("it is not a mapping of names to values")
        return flatten_attributes(settings, prefix, lenient=True) if settings else {}
    except (ValueError, OSError, RecursionError) as error:
        Place(path).warn(
            f"the config is left out: {' '.join(str(error).removeprefix(str(path)).split()).lstrip(',: ')}"
        )
        return {}


def _load_yaml(path: Path, encoding: str | None) -> object:
    if path.stat().st_size > _LARGEST_YAML_BYTES:
        raise ValueError(f"it has more than {_LARGEST_YAML_BYTES:,} bytes")
    try:
        settings = yaml.load("".join(text_blocks(path, encoding, lambda _: None)), _plain_loader())
    except (yaml.YAMLError, TypeError) as error:
        raise ValueError(f"it is not valid YAML: {error}") from error
    if isinstance(settings, dict) and ("_wandb" in settings or "wandb_version" in settings):
        wrapped = {key: entry for key, entry in settings.items() if isinstance(entry, dict) and key != "_wandb"}
        return {key: entry.get("value") for key, entry in wrapped.items()}
    return settings


@cache
def _plain_loader() -> type[yaml.SafeLoader]:
    """Reads the Python objects that trainers dump as plain data. It imports and calls nothing that a file names."""

    class Loader(yaml.SafeLoader):
        pass

    def plain(loader: Loader, tag: str, node: yaml.Node) -> object:
        if isinstance(node, yaml.MappingNode):
            return loader.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            items = loader.construct_sequence(node, deep=True)
            return dict(*items) if tag.endswith("collections.OrderedDict") else items
        return node.value or tag.rpartition(":")[2]  # a class or a function has its name in the tag

    Loader.add_multi_constructor("", plain)
    # PyYAML takes 3e-4 for text, as YAML 1.1 did. Hydra and YAML 1.2 take it for a number.
    exponent = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, list("-+.0123456789"))
    return Loader
