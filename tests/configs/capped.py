"""Tests of limits run in a process of their own, which cannot take the machine down if a limit fails."""

import os
import subprocess
import sys
import textwrap

_CAPS = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
"""


def run_capped(code: str, *arguments: object) -> str:
    """What `code` prints, given 1 GiB of private memory and 30 s of CPU. It must succeed."""
    command = [sys.executable, "-c", _CAPS + textwrap.dedent(code), *map(str, arguments)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each thread's buffer would count
    result = subprocess.run(command, capture_output=True, text=True, timeout=180, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout
