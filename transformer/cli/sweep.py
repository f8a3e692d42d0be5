"""Runs a config's trials, each in a subfolder. The same command again goes on where it stopped.

Example:
  transformer sweep --config=table3:multi30k --workdir=workdirs/table3 --config.sweep.seeds=0,1
"""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from transformer.cli import job_flags, shared_flags
from transformer.cli.command_line import Flags
from transformer.errors import RunError, Stopped, UserError

if TYPE_CHECKING:
    from transformer.config.trials import Trial
    from transformer.experiments.children import Children
    from transformer.runs.workdir import Workdir

_FIRST_PORT = 8476
_FROM_THE_PARENT = ["-"]  # As --trial. The process then reads a trial's number, and a step to pause at, from each line.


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
        run_trial = stack.enter_context(contextlib.closing(_Worker(children, arguments))) if children else here
        results = run_trials(config, arguments.workdir, arguments.trial, arguments.trust_code, run_trial)
    if not arguments.process_id:
        print(f"Finished {len(results)} of {len(trials)} trials in {arguments.workdir}. `compare` shows them.")
    return None


def _serve(arguments: SimpleNamespace) -> None:
    """Answers each trial with a line on standard output, which a researcher's `print` must therefore not reach."""
    from transformer.config.trials import expand
    from transformer.experiments.sweeping import train_trial
    from transformer.runs.sweep_folder import SweepFolder
    from transformer.training import programs

    answers, folder = os.dup(1), SweepFolder(arguments.workdir)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    trials = expand(shared_flags.load_config(arguments), folder.path)
    with job_flags.joined(arguments), programs.sharing():
        for line in sys.stdin:
            number, pause_at = map(int, line.split())
            train_trial(trials[number], folder.workdir(trials[number]), arguments.trust_code, pause_at)
            os.write(answers, b"\n")


class _Worker:
    """A child process that runs one trial after another. If a trial takes it down, the next trial gets a new one."""

    def __init__(self, children: "Children", arguments: SimpleNamespace) -> None:
        self._children, self._arguments = children, arguments
        self._process: Any = None

    def __call__(self, trial: "Trial", workdir: "Workdir", pause_at: int) -> None:
        from transformer.experiments.children import STOPPED

        children, is_done = self._children, False
        if not children.stop_signal:
            self._process = self._process or self._start(trial)
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(f"{trial.number} {pause_at}\n".encode())
            is_done = bool(self._process.stdout.readline())
        is_job = self._arguments.distributed or self._arguments.coordinator_address
        status = self.close() if is_job or not is_done else 0
        if children.stop_signal or status in STOPPED:
            raise Stopped(children.stop_signal or status - 128, "The same command goes on with the sweep.")
        if status or not is_done:
            raise RunError(f"its process ended with status {status}.")

    def close(self) -> int:
        from transformer.experiments.children import status_of

        process, self._process = self._process, None
        if process:
            process.communicate()
        return status_of(process) if process else 0

    def _start(self, trial: "Trial") -> Any:
        """In a job each trial has a process and a port, so that a host that is a trial ahead waits for the others."""
        from transformer.config.loading import config_flags

        arguments = self._arguments
        command = ["sweep", f"--workdir={arguments.workdir}", "--trial=-"]
        command += config_flags(arguments.config, arguments.overrides, arguments.trust_code)
        command += ["--distributed"] * arguments.distributed
        if arguments.coordinator_address:
            host, _, port = arguments.coordinator_address.rpartition(":")
            command += [f"--coordinator_address={host}:{int(port) + trial.number}"]
            command += [f"--num_processes={arguments.num_processes}", f"--process_id={arguments.process_id}"]
        port = str(int(os.environ.get("JAX_COORDINATOR_PORT", _FIRST_PORT)) + trial.number)
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        return self._children.start(command, {"JAX_COORDINATOR_PORT": port}, **pipes)
