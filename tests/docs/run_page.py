"""`python -m tests.docs.run_page PAGE FOLDER` runs a page's Python blocks and `metrana` commands in FOLDER."""

import itertools
import os
import re
import shlex
import subprocess
import sys
import types
import warnings
from pathlib import Path

from examples.local_ray import keep_ray_local
from metrana.model.errors import NoMatchingAttributeWarning, NoMatchingSeriesWarning
from tests.docs.pages import ROOT, SHELLS, blocks

_OPERATORS = {"&&", "||", "|", ";", "&", ">", ">>", "2>"}
_FILE_NAME = re.compile(r"# (\w+\.py)\n")  # a block that begins so is a file for the page's commands


def metrana_commands(code):
    """The arguments of each `metrana` command in a shell block."""
    for line in code.replace("\\\n", " ").splitlines():
        if "metrana " in line:
            words = shlex.split(line.removeprefix("$ "), comments=True)
            for _, group in itertools.groupby(words, _OPERATORS.__contains__):
                program, *arguments = group
                if program == "metrana":
                    yield arguments


def run_command(arguments):
    from metrana.cli import main

    print("$ metrana", shlex.join(arguments))
    # A server never ends, and a URL or a variable names something of the reader's: these are only parsed.
    if arguments[0] == "ui" or any("://" in word or word.startswith("$") for word in arguments):
        main.commands[arguments[0]].make_context(arguments[0], arguments[1:])
    elif arguments[0] == "run":  # it ends its process, and prints to standard error
        sys.stdout.flush()
        subprocess.run([sys.executable, "-m", "metrana", *arguments], stderr=subprocess.STDOUT, check=True)
    else:
        main(arguments, prog_name="metrana", standalone_mode=False)


def run(page, folder):
    keep_ray_local()
    os.environ["MPLBACKEND"] = "agg"
    os.chdir(folder)
    sys.path[:1] = [folder, str(ROOT / "examples")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "examples")]))
    # An example that reads nothing would otherwise pass.
    for category in (NoMatchingSeriesWarning, NoMatchingAttributeWarning):
        warnings.simplefilter("error", category)
    # As in a script, so that Ray pickles the page's classes by value.
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    files = {block: named[1] for block in blocks(page) if (named := _FILE_NAME.match(block.code))}
    for block, name in files.items():
        Path(name).write_text(block.code, encoding="utf-8")
    for block in blocks(page):
        if block.language == "python" and block not in files:
            exec(compile("\n" * (block.first_line - 1) + block.code, str(page), "exec"), script.__dict__)
        elif block.language in SHELLS:
            for arguments in metrana_commands(block.code):
                run_command(arguments)


if __name__ == "__main__":
    _this_module = sys.modules["__main__"]  # kept alive after `run` replaces it
    run(Path(sys.argv[1]), sys.argv[2])
