"""Writes a model with its tokenizer, for CTranslate2 or Transformers, to serve without JAX.

Example:
  transformer export --workdir=workdirs/multi30k --output=multi30k-ct2
"""

import importlib
from types import SimpleNamespace
from typing import Literal

from transformer.cli import shared_flags
from transformer.cli.command_line import Flags


def define_flags(flags: Flags) -> None:
    shared_flags.define_model(flags, computes=False)
    flags.text("output", "A new or empty folder.", required=True)
    flags.text("format", "ctranslate2 or huggingface.", default="ctranslate2")


def run(arguments: SimpleNamespace) -> None:
    from transformer.config import fields

    format = fields.convert(Literal["ctranslate2", "huggingface"], arguments.format, "--format")
    importlib.import_module(f"transformer.pretrained.{format}_export").export(
        shared_flags.open_model(arguments), arguments.output
    )
    print(f"Exported to {arguments.output}")
