"""Writes a model with its tokenizer, for CTranslate2, Transformers or PEFT, to serve without JAX.

Example:
  transformer export --workdir=workdirs/multi30k --output=multi30k-ct2
"""

import importlib
from types import SimpleNamespace
from typing import Literal

from transformer.cli import shared_flags
from transformer.cli.command_line import Flags
from transformer.errors import UserError


def define_flags(flags: Flags) -> None:
    shared_flags.define_model(flags, computes=False)
    flags.text("output", "A new or empty folder.", required=True)
    flags.text("format", "ctranslate2, huggingface, or peft for a LoRA run's adapter.", default="ctranslate2")
    flags.text("quantization", "int8 stores CTranslate2's matrices in a quarter of the space.")


def run(arguments: SimpleNamespace) -> None:
    from transformer.config import fields
    from transformer.console import waiting

    format = fields.convert(Literal["ctranslate2", "huggingface", "peft"], arguments.format, "--format")
    options = {}
    if arguments.quantization is not None:
        if format != "ctranslate2":
            raise UserError("--quantization is for --format=ctranslate2. Leave it out.")
        options["quantization"] = fields.convert(Literal["int8"], arguments.quantization, "--quantization")
    model = shared_flags.open_model(arguments)
    with waiting("Exporting"):
        importlib.import_module(f"transformer.pretrained.{format}_export").export(model, arguments.output, **options)
    print(f"Exported to {arguments.output}")
