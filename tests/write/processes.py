"""Scripts in processes of their own. Each has `metrana` imported, and its store's address in `store`."""

import subprocess
import sys
import textwrap


def command(script, store):
    return [sys.executable, "-c", "import sys, metrana\nstore = sys.argv[1]\n" + textwrap.dedent(script), str(store)]


def run_script(script, store, returncode=0):
    done = subprocess.run(command(script, store), capture_output=True, text=True, timeout=300)
    assert done.returncode == returncode, done.stderr
    return done
