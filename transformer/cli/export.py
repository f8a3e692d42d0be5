"""Writes a CTranslate2 model with its vocabulary, to serve without JAX.

Example:
  transformer export --workdir=workdirs/multi30k --output=multi30k-ct2
"""

from types import SimpleNamespace

from transformer.cli import shared_flags
from transformer.cli.command_line import Flags


def define_flags(flags: Flags) -> None:
    shared_flags.define_model(flags, computes=False)
    flags.text("output", "A new or empty folder.", required=True)


def run(arguments: SimpleNamespace) -> None:
    from transformer.inference.export import export

    export(shared_flags.open_model(arguments), arguments.output)
    print(f"Exported to {arguments.output}")
