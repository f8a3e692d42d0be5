import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from transformer.cli.main import run

PROGRAM = [sys.executable, "-m", "transformer"]


def call(*arguments):
    """Runs a command in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = run([str(argument) for argument in arguments])
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


def refusal(*arguments):
    result = call(*arguments)
    assert (result.status, result.out) == (2, ""), result
    return result.err


@contextlib.contextmanager
def started(*arguments, devices=1, env=None, **options):
    """Runs a command in a process of its own, which does not outlive the block."""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | (env or {})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen([*PROGRAM, *map(str, arguments)], env=env, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def ended(process, status=0, stdin=None):
    out, err = process.communicate(stdin, timeout=1500)
    assert process.returncode == status, err
    return SimpleNamespace(out=out, err=err)


def spawn(*arguments, status=0, stdin=None, **options):
    with started(*arguments, stdin=subprocess.PIPE, **options) as process:
        return ended(process, status, stdin)


@contextlib.contextmanager
def job(*arguments, folders=(None, None), **options):
    """Two processes that train together over loopback."""
    common = [*arguments, f"--coordinator_address=127.0.0.1:{free_port()}", "--num_processes=2"]
    with (
        started(*common, "--process_id=0", cwd=folders[0], **options) as first,
        started(*common, "--process_id=1", cwd=folders[1], **options) as second,
    ):
        yield first, second


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def metrics(workdir):
    file = Path(workdir) / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def losses(workdir):
    return {record["step"]: record["loss"] for record in metrics(workdir)}


def wait_until(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.005)
