"""The public surface of whichever metrana is imported, as plain data. `python surface.py FILE` saves a release's."""

import enum
import importlib
import importlib.metadata
import inspect
import json
import re
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import metrana

CORE = ["metrana", *(f"metrana.{name}" for name in ("cli", "metrics", "plot", "query", "server", "transfer"))]
FRAMEWORKS = [
    *(f"metrana.callbacks{name}" for name in ("", ".rllib", ".sb3")),
    *(f"metrana.integrations.{name}" for name in ("gymnasium", "phantom")),
]
_OPERATORS = re.compile(r"__(init|call|enter|exit|iter|len|and|or|invert|lt|le|gt|ge|getitem)__")


def parameters(function):
    """Each parameter's name, kind and default."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else re.sub(r" at 0x\w+", "", repr(p.default))]
        for p in inspect.signature(function).parameters.values()
    ]


def _of_object(name, found):
    yield name, parameters(found) if inspect.isfunction(found) else None
    if not inspect.isclass(found):
        return
    fields = [*getattr(found, "_fields", ()), *getattr(found, "__dataclass_fields__", ())]
    yield from ((f"{name}.{field}", None) for field in fields if field[0] != "_")
    if issubclass(found, enum.Enum):
        yield from ((f"{name}.{key} = {member.value!r}", None) for key, member in found.__members__.items())
        return
    if issubclass(found, BaseException):
        yield from ((f"{name} is a {base.__name__}", None) for base in found.__mro__[1:])
    for base in reversed(found.__mro__):
        for key in vars(base) if base.__module__.startswith("metrana") else ():
            if key[0] != "_" or _OPERATORS.fullmatch(key):
                member = getattr(found, key)
                yield f"{name}.{key}", parameters(member) if inspect.isroutine(member) else None


def of_modules(names):
    surface = {}
    for module in map(importlib.import_module, names):
        for name in module.__all__:
            surface.update(_of_object(f"{module.__name__}.{name}", getattr(module, name)))
    return surface


def _of_commands():
    from metrana.cli import main

    for name, command in main.commands.items():
        yield f"metrana {name}"
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        yield from (f"metrana {name} takes argument {index + 1}" for index in range(len(arguments)))
        for option in (p for p in command.params if p.param_type_name == "option"):
            for flag in (*option.opts, *option.secondary_opts):
                yield f"metrana {name} {flag}{'' if option.is_flag else ' VALUE'}"
                yield from (f"metrana {name} {flag} {choice}" for choice in getattr(option.type, "choices", ()))


def _of_schema(path, schema, components, depth=0):
    if "$ref" in schema:
        schema = components[schema["$ref"].rpartition("/")[2]]
    yield from (f"{path} = {value}" for value in schema.get("enum", ()))
    for inner in (*schema.get("anyOf", ()), *schema.get("allOf", ()), *filter(None, [schema.get("items")])):
        yield from _of_schema(path, inner, components, depth)
    for name, inner in schema.get("properties", {}).items() if depth < 6 else ():
        yield f"{path}.{name}"
        yield from _of_schema(f"{path}.{name}", inner, components, depth + 1)


def _of_routes(store):
    from metrana.server import create_app

    described = create_app(store).openapi()
    for path, methods in described["paths"].items():
        for method, route in methods.items():
            yield f"{method} {path}"
            for side, body in (("request", route.get("requestBody")), ("response", route["responses"].get("200"))):
                schema = (body or {}).get("content", {}).get("application/json", {}).get("schema", {})
                yield from _of_schema(f"{method} {path} {side}", schema, described["components"]["schemas"])


def _of_views(store):
    with closing(sqlite3.connect(store)) as database:
        for (view,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'view'").fetchall():
            columns = database.execute(f"SELECT * FROM {view}").description
            yield from (f"column {index + 1} of {view} is {column[0]}" for index, column in enumerate(columns))


def of_core():
    from metrana.query import QueryClient

    with tempfile.TemporaryDirectory() as folder:
        metrana.init(store=(store := f"{folder}/metrana.db")).close()
        facts = [*_of_commands(), *_of_routes(store), *_of_views(store)]
        with QueryClient(store) as client:
            statements = dict(_of_object("QueryClient.sql", type(client.sql)))
    statements.pop("QueryClient.sql.__init__", None)
    facts += [f"the extra {name}" for name in importlib.metadata.metadata("metrana-sql").get_all("Provides-Extra")]
    return of_modules(CORE) | statements | dict.fromkeys(facts)


if __name__ == "__main__":
    lines = lambda surface: ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in surface.items())  # noqa: E731
    core, frameworks = lines(of_core()), lines(of_modules(FRAMEWORKS))
    Path(sys.argv[1]).write_text(f'{{"core": {{\n{core}\n}},\n"frameworks": {{\n{frameworks}\n}}}}\n')
