import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="it needs seccomp")
@pytest.mark.parametrize(
    ("family", "kind", "opens"),
    [("AF_INET", "SOCK_STREAM", True), ("AF_INET", "SOCK_DGRAM", False), ("AF_INET6", "SOCK_DGRAM", False)],
)
def test_the_browsers_launcher_allows_only_tcp(family, kind, opens):
    launcher = [sys.executable, "-I", Path(__file__).parent / "support" / "only_tcp.py"]
    program = [sys.executable, "-c", f"from socket import *; socket({family}, {kind})"]
    done = subprocess.run([*launcher, *program], capture_output=True, text=True)
    assert (done.returncode == 0, "Address family not supported" in done.stderr) == (opens, not opens)
