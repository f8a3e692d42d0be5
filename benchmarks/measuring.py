"""Time and peak memory of a command."""

import os
import subprocess
import sys
import time
from typing import NamedTuple


class Usage(NamedTuple):
    seconds: float
    gigabytes: float


def measure(*arguments: object) -> Usage:
    """Runs Python with these arguments in a new process."""
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {arguments}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Usage(time.monotonic() - start, usage.ru_maxrss * unit / 1e9)
