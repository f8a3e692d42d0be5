"""Learns a vocabulary, trains, validates, saves and scores. The same command again resumes.

Example:
  transformer train --config=multi30k --workdir=workdirs/multi30k --config.model.dropout=0.2
"""

import atexit
import logging
import os
import signal
from types import SimpleNamespace

from transformer.cli import shared_flags
from transformer.cli.command_line import Flags
from transformer.cli.printing import print_json, print_scores
from transformer.errors import Interrupted, UserError, exit_status


def define_flags(flags: Flags) -> None:
    shared_flags.define_config(flags)
    flags.text("workdir", "A new or empty folder, or a run to resume. It may be a gs:// address.", required=True)
    flags.switch("json", "Prints the results as one JSON object.")
    flags.switch("distributed", "Joins the other processes of a TPU pod, a Slurm job or a Kubernetes job.")
    flags.text("coordinator_address", "HOST:PORT of process 0, to join processes that were started by hand.")
    flags.number("num_processes", "How many processes were started by hand.")
    flags.number("process_id", "Which of them this is, from 0.")


def run(arguments: SimpleNamespace) -> None:
    # Until the loop takes over there is nothing to save, and every file is written whole or not at all.
    signal.signal(signal.SIGTERM, lambda number, frame: os._exit(128 + number))
    from transformer.config.loading import load_config

    config = load_config(arguments.config, arguments.overrides)
    by_hand = (arguments.coordinator_address, arguments.num_processes, arguments.process_id)
    if by_hand != (None,) * 3 and (None in by_hand or not 0 <= arguments.process_id < arguments.num_processes):
        raise UserError("Give all of --coordinator_address, --num_processes and a --process_id below that number.")

    from transformer.sharding import processes
    from transformer.training.run import train

    # Each of Orbax's threads logs a traceback for an error that it raises too.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    if is_job := arguments.distributed or arguments.coordinator_address:
        processes.join(*by_hand)
    try:
        results = train(config, arguments.workdir, trust_code=arguments.trust_code)
    except BaseException as failure:
        if is_job and not isinstance(failure, Interrupted):
            # Before JAX's own exit, which waits for processes that may be waiting for this one.
            atexit.register(os._exit, exit_status(failure))
        raise
    if not processes.is_leader():
        return
    if arguments.json:
        print_json(results)
        return
    print(f"Trained for {results['step']:,} steps in {arguments.workdir}")
    if split := next((name for name in ("test", "valid") if name in results), None):
        for example in results["examples"]:
            print("", *(f"{role:<13}{text}" for role, text in example.items()), sep="\n")
        print(f"\nScores on data.{split} ({config.data[split]}):")
        print_scores(results[split])
