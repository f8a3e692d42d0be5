"""Runs a command on a TPU VM, whose disk will not last, and keeps a copy of its log in the workdir.

python -m transformer.launch.worker LOGS ARGUMENT...
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from transformer import storage
from transformer.experiments.children import Children, status_of

_UPLOAD_SECONDS = 30


def main(logs: str, *arguments: str) -> None:
    """Leaves the log in ../log and, when all is over, the exit status in ../status."""
    log, status = Path("../log"), Path("../status")
    copy = storage.locate(logs) / f"{time.strftime('%Y%m%d-%H%M%S')}-{socket.gethostname()}-{os.getpid()}.log"
    with Children() as children, log.open("ab") as stream:
        process = children.start(arguments, stdout=stream, stderr=stream)
        while process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_UPLOAD_SECONDS)
            try:
                storage.write_whole(copy, log.read_bytes())
            except Exception as error:  # A store fails in many ways, and none should end the run.
                print(f"Cannot copy the log to {copy}: {error}", file=sys.stderr)
        storage.write_whole(storage.locate(status), str(status_of(process)))


if __name__ == "__main__":
    main(*sys.argv[1:])
