"""Trains a run or a sweep again, and says whether each of its figures agrees.

Example:
  transformer reproduce workdirs/sizes --workdir=workdirs/sizes-again
  transformer reproduce workdirs/sizes --notebook=reproduce.ipynb
"""

from types import SimpleNamespace

from transformer.cli.command_line import Flags
from transformer.cli.printing import print_json
from transformer.errors import RunError, UserError


def define_flags(flags: Flags) -> None:
    flags.operands = "WORKDIR"
    flags.text("workdir", "A new folder for the runs.")
    flags.text("notebook", "Writes a Colab notebook that does the same, and trains nothing.")
    flags.texts("moved", "Where a corpus or a parent now is, as OLD=NEW. It may be repeated.", required=False)
    flags.switch("trust_code", "Lets the code that the runs have kept be imported and run.")
    flags.switch("json", "Prints one JSON object.")


def run(arguments: SimpleNamespace) -> None:
    from transformer import storage
    from transformer.experiments.notebook import notebook_for
    from transformer.experiments.reproducing import reproduce
    from transformer.experiments.tables import as_text
    from transformer.sharding.runtime import tune_process

    if len(arguments.operands) != 1 or bool(arguments.workdir) == bool(arguments.notebook):
        raise UserError("Name one run or sweep, and either --workdir=NEW or --notebook=FILE.ipynb.")
    if not all(old and new for old, _, new in (one.rpartition("=") for one in arguments.moved or ())):
        raise UserError("--moved takes the old name, = and the new one.")
    (original,), moved = arguments.operands, dict(one.rsplit("=", 1) for one in arguments.moved or ())
    if arguments.notebook:
        if not arguments.notebook.lower().endswith(".ipynb"):
            raise UserError(f"--notebook is {arguments.notebook}. End its name in .ipynb.")
        storage.write_output(arguments.notebook, notebook_for(original, moved))
        return

    tune_process()
    report = reproduce(original, arguments.workdir, trust_code=arguments.trust_code, moved=moved)
    if arguments.json:
        print_json(report)
    else:
        rows = [[f"{x:.6g}" if isinstance(x, float) else str(x) for x in one.values()] for one in report["figures"]]
        print(as_text([list(report["figures"][0]), *rows]))
    if wrong := sum(figure["verdict"] == "differs" for figure in report["figures"]):
        raise RunError(f"{wrong} of {len(report['figures'])} figures differ.")
