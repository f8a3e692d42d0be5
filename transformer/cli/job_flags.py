"""Runs as one process of a job, or alone."""

import atexit
import contextlib
import os
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from transformer import signals
from transformer.cli.command_line import Flags
from transformer.errors import Interrupted, UserError, exit_status
from transformer.storage import Location


def define(flags: Flags) -> None:
    flags.switch("distributed", "Joins the other processes of a TPU pod, a Slurm job or a Kubernetes job.")
    flags.text("coordinator_address", "HOST:PORT of process 0, to join processes that were started by hand.")
    flags.number("num_processes", "How many processes were started by hand.")
    flags.number("process_id", "Which of them this is, from 0.")


def is_job(arguments: SimpleNamespace) -> bool:
    return bool(arguments.distributed or arguments.coordinator_address)


def check(arguments: SimpleNamespace) -> None:
    by_hand = _by_hand(arguments)
    if by_hand != (None,) * 3 and (None in by_hand or not 0 <= arguments.process_id < arguments.num_processes):
        raise UserError("Give all of --coordinator_address, --num_processes and a --process_id below that number.")
    if arguments.coordinator_address and not re.fullmatch(r".+:[0-9]+", arguments.coordinator_address):
        raise UserError(f"--coordinator_address is {arguments.coordinator_address!r}; it must be HOST:PORT.")


def train(arguments: SimpleNamespace, config: Any, workdir: Location) -> dict[str, Any] | None:
    """The results, in the process that is to print them."""
    from transformer.console import waiting

    with joined(arguments) as is_leader:
        with waiting("Loading the libraries"):
            from transformer.training import run

        results = run.train(config, workdir, trust_code=arguments.trust_code)
    return results if is_leader else None


@contextlib.contextmanager
def joined(arguments: SimpleNamespace) -> Iterator[bool]:
    """Joins the job that the flags name, if any, and tells whether this process leads it."""
    # Until the loop takes over there is nothing to save, and every file is written whole or not at all.
    signals.exit_on_sigterm(at_once=True)
    from transformer.sharding import processes
    from transformer.sharding.runtime import reuse_freed_memory, tune_process

    reuse_freed_memory()  # Before JAX starts threads.
    if in_a_job := is_job(arguments):
        processes.join(*_by_hand(arguments))
    tune_process()
    try:
        yield not in_a_job or processes.is_leader()
    except BaseException as failure:
        if in_a_job and not isinstance(failure, Interrupted):
            # Before JAX's own exit, which waits for processes that may be waiting for this one.
            atexit.register(os._exit, exit_status(failure))
        raise


def _by_hand(arguments: SimpleNamespace) -> tuple[Any, Any, Any]:
    return arguments.coordinator_address, arguments.num_processes, arguments.process_id
