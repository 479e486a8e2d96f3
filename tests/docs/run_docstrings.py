"""`python -m tests.docs.run_docstrings FOLDER MODULE[:TEXT]...` runs the examples of the modules' public names.

Each example has an empty folder, and starts with `metrana`, `np`, `pd`, and the public names of `metrana.query` and of
its own module. TEXT keeps only the names that contain it.
"""

import doctest
import importlib
import inspect
import os
import sys
import tempfile
import warnings

import numpy as np
import pandas as pd

import metrana
import metrana.query
from examples.local_ray import keep_ray_local

CORE_MODULES = [
    "metrana",
    "metrana.query",
    "metrana.diagnose",
    "metrana.metrics",
    "metrana.plot",
    "metrana.server",
    "metrana.transfer",
    "metrana.integrations.gymnasium",
    "metrana.integrations.tensorboard",
]
FRAMEWORK_MODULES = ["metrana.callbacks"]


def public_objects(module):
    """Each public name and its object, then each public member of a class among them."""
    for name in module.__all__:
        yield name, (found := getattr(module, name))
        for base in inspect.getmro(found) if inspect.isclass(found) else ():
            if base.__module__.startswith("metrana"):
                yield from [(f"{name}.{key}", member) for key, member in vars(base).items() if key[0] != "_"]


def needs_example(name, found):
    """Functions, and the methods of the two classes that do the logging and the reading."""
    return inspect.isfunction(found) and name.rpartition(".")[0] in ("", "Run", "QueryClient")


def failures(module, only, folder):
    names = {"metrana": metrana, "np": np, "pd": pd}
    names |= {name: getattr(source, name) for source in (metrana.query, module) for name in source.__all__}
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    seen = set()
    for name, found in public_objects(module):
        text = inspect.getdoc(found) or ""
        if only not in name or (text in seen and ">>>" in text):
            continue
        seen.add(text)
        if ">>>" in text:
            os.chdir(tempfile.mkdtemp(dir=folder))
            if runner.run(doctest.DocTestParser().get_doctest(text, names, name, module.__name__, 0)).failed:
                yield f"the example of {name} fails"
            metrana.close()
        elif needs_example(name, found):
            yield f"{name} has no example"


def main(folder, *modules):
    keep_ray_local()
    os.environ["MPLBACKEND"] = "agg"
    # An example that reads nothing would otherwise pass.
    for category in (metrana.NoMatchingSeriesWarning, metrana.NoMatchingAttributeWarning):
        warnings.simplefilter("error", category)
    found = [
        failure
        for name, _, only in (module.partition(":") for module in modules)
        for failure in failures(importlib.import_module(name), only, folder)
    ]
    return "\n".join(found) or None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
