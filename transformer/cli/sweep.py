"""Runs a config's trials, each in a subfolder. The same command again goes on where it stopped.

Example:
  transformer sweep --config=table3:multi30k --workdir=workdirs/table3 --config.sweep.seeds=0,1
"""

import contextlib
import os
import subprocess
from types import SimpleNamespace
from typing import TYPE_CHECKING

from transformer.cli import job_flags, shared_flags
from transformer.cli.command_line import Flags
from transformer.errors import RunError, Stopped, UserError

if TYPE_CHECKING:
    from transformer.config.trials import Trial
    from transformer.experiments.children import Children
    from transformer.runs.workdir import Workdir

_FIRST_PORT = 8476


def define_flags(flags: Flags) -> None:
    shared_flags.define_config(flags)
    flags.text("workdir", "The sweep's folder. It may be a gs:// address.")
    flags.texts("trial", "Runs only this trial, by its number or name in --list. It may be repeated.", required=False)
    flags.switch("list", "Checks the trials, and prints one a line: its number, its name and what it changes.")
    job_flags.define(flags)


def run(arguments: SimpleNamespace) -> None:
    from transformer.config.trials import choose, expand
    from transformer.console import log
    from transformer.experiments.children import Children
    from transformer.experiments.sweeping import checked, run_trials, train_trial

    config = shared_flags.load_config(arguments)
    trials = choose(expand(config), arguments.trial)
    is_one_trial = len(arguments.trial or ()) == 1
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
        return
    if not arguments.workdir:
        raise UserError("sweep needs --workdir, a folder for its trials, unless it has --list.")
    job_flags.check(arguments)

    def here(trial: "Trial", workdir: "Workdir") -> None:
        with job_flags.joined(arguments):
            train_trial(trial, workdir, arguments.trust_code)

    with contextlib.nullcontext() if is_one_trial else Children() as children:
        run_trial = (lambda trial, _: _in_a_child(children, arguments, trial)) if children else here
        results = run_trials(config, arguments.workdir, arguments.trial, arguments.trust_code, run_trial)
    if not arguments.process_id:
        print(f"Finished {len(results)} of {len(trials)} trials in {arguments.workdir}. `compare` shows them.")


def _in_a_child(children: "Children", arguments: SimpleNamespace, trial: "Trial") -> None:
    """Each trial has a port of its own, so that a host that is a trial ahead waits for the others."""
    from transformer.config.loading import config_flags
    from transformer.experiments.children import STOPPED, status_of

    command = ["sweep", f"--workdir={arguments.workdir}", f"--trial={trial.name}"]
    command += config_flags(arguments.config, arguments.overrides, arguments.trust_code)
    command += ["--distributed"] * arguments.distributed
    if arguments.coordinator_address:
        host, _, port = arguments.coordinator_address.rpartition(":")
        command += [f"--coordinator_address={host}:{int(port) + trial.number}"]
        command += [f"--num_processes={arguments.num_processes}", f"--process_id={arguments.process_id}"]
    environment = {"JAX_COORDINATOR_PORT": str(int(os.environ.get("JAX_COORDINATOR_PORT", _FIRST_PORT)) + trial.number)}
    status = 0 if children.stop_signal else status_of(children.start(command, environment, stdout=subprocess.DEVNULL))
    if children.stop_signal or status in STOPPED:
        raise Stopped(children.stop_signal or status - 128, "The same command goes on with the sweep.")
    if status:
        raise RunError(f"its process ended with status {status}.")
