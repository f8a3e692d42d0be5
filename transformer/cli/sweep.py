"""Runs a config's trials, each in a subfolder. The same command again goes on where it stopped.

Example:
  transformer sweep --config=table3:multi30k --workdir=workdirs/table3 --config.sweep.seeds=0,1
"""

import contextlib
import functools
import os
from types import SimpleNamespace
from typing import TYPE_CHECKING

from transformer.cli import job_flags, shared_flags
from transformer.cli.command_line import Flags
from transformer.errors import UserError

if TYPE_CHECKING:
    from transformer.config.trials import Trial
    from transformer.experiments.worker import Command
    from transformer.runs.workdir import Workdir

_FIRST_PORT = 8476
_FROM_THE_PARENT = ["-"]  # As --trial. The process is then a sweep's worker.


def define_flags(flags: Flags) -> None:
    shared_flags.define_config(flags)
    flags.text("workdir", "The sweep's folder. It may be a gs:// address.")
    flags.texts("trial", "Runs only this trial, by its number or name in --list. It may be repeated.", required=False)
    flags.switch("list", "Checks the trials, and prints one a line: its number, its name and what it changes.")
    job_flags.define(flags)


def run(arguments: SimpleNamespace) -> None:
    from transformer.config.trials import choose, expand, sweep_settings
    from transformer.console import log
    from transformer.experiments.children import Children
    from transformer.experiments.sweeping import checked, run_trials, train_trial
    from transformer.experiments.worker import Worker

    if arguments.trial == _FROM_THE_PARENT:
        return _serve(arguments)
    config = shared_flags.load_config(arguments)
    trials = choose(expand(config), arguments.trial)
    for key in arguments.overrides:
        if own := [trial.name for trial in trials if key in trial.change.overrides]:
            log.warning(f"--config.{key} does not reach the trials that set it themselves: {'; '.join(own)}.")
    if arguments.list:
        for trial in trials:
            if not trial.needs:
                checked(trial, None, arguments.trust_code)
        names = [" ".join(trial.name.split()) for trial in trials]
        width = max(map(len, names))
        for trial, name in zip(trials, names, strict=True):
            changes = " ".join(f"{key}={value!r}" for key, value in trial.change.overrides.items())
            print(f"{trial.number:<4}{name:<{width}}  {changes}".rstrip())
        return None
    if not arguments.workdir:
        raise UserError("sweep needs --workdir, a folder for its trials, unless it has --list.")
    job_flags.check(arguments)

    def here(trial: "Trial", workdir: "Workdir", pause_at: int) -> None:
        with job_flags.joined(arguments):
            train_trial(trial, workdir, arguments.trust_code, pause_at)

    # A process can join a job only once, and halving comes back to a trial.
    is_one_trial = len(arguments.trial or ()) == 1 and not sweep_settings(config).halving
    with contextlib.nullcontext() if is_one_trial else Children() as children, contextlib.ExitStack() as stack:
        worker = children and Worker(children, functools.partial(_to_serve, arguments), job_flags.is_job(arguments))
        run_trial = stack.enter_context(contextlib.closing(worker)) if worker else here
        results = run_trials(config, arguments.workdir, arguments.trial, arguments.trust_code, run_trial)
    if not arguments.process_id:
        print(f"Finished {len(results)} of {len(trials)} trials in {arguments.workdir}. `compare` shows them.")
    return None


def _serve(arguments: SimpleNamespace) -> None:
    from transformer.config.trials import expand
    from transformer.experiments.sweeping import train_trial
    from transformer.experiments.worker import orders
    from transformer.runs.sweep_folder import SweepFolder
    from transformer.training import programs

    asked, folder = orders(), SweepFolder(arguments.workdir)
    trials = expand(shared_flags.load_config(arguments), folder.path)
    with job_flags.joined(arguments), programs.sharing():
        for number, pause_at in asked:
            train_trial(trials[number], folder.workdir(trials[number]), arguments.trust_code, pause_at)


def _to_serve(arguments: SimpleNamespace, trial: "Trial") -> "Command":
    """In a job each trial has its own port, so that a host that is a trial ahead waits for the others."""
    from transformer.config.loading import config_flags

    command = ["sweep", f"--workdir={arguments.workdir}", "--trial=-"]
    command += config_flags(arguments.config, arguments.overrides, arguments.trust_code)
    command += ["--distributed"] * arguments.distributed
    if arguments.coordinator_address:
        host, _, port = arguments.coordinator_address.rpartition(":")
        command += [f"--coordinator_address={host}:{int(port) + trial.number}"]
        command += [f"--num_processes={arguments.num_processes}", f"--process_id={arguments.process_id}"]
    first_port = int(os.environ.get("JAX_COORDINATOR_PORT", _FIRST_PORT))
    return command, {"JAX_COORDINATOR_PORT": str(first_port + trial.number)}
