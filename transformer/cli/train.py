"""Learns a vocabulary, trains, validates, saves and scores. The same command again resumes.

Example:
  transformer train --config=multi30k --workdir=workdirs/multi30k --config.model.dropout=0.2
"""

from types import SimpleNamespace

from transformer.cli import job_flags, shared_flags
from transformer.cli.command_line import Flags
from transformer.cli.printing import print_json, print_scores


def define_flags(flags: Flags) -> None:
    shared_flags.define_config(flags)
    flags.text("workdir", "A new or empty folder, or a run to resume. It may be a gs:// address.", required=True)
    flags.switch("json", "Prints the results as one JSON object.")
    job_flags.define(flags)


def run(arguments: SimpleNamespace) -> None:
    from transformer.console import log

    config = shared_flags.load_config(arguments)
    job_flags.check(arguments)
    if config.get("sweep", {}).get("trials"):
        log.warning("This config has a sweep, and `train` runs only the config that it starts from. See `sweep`.")
    if (results := job_flags.train(arguments, config, arguments.workdir)) is None:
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
