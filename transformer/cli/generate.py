"""Continues text with a decoder-only model.

Example:
  transformer generate --workdir=workdirs/lm --prompt="A man in a" --top_p=0.9 --seed=1
"""

from types import SimpleNamespace

from transformer.cli import shared_flags
from transformer.cli.command_line import Flags


def define_flags(flags: Flags) -> None:
    shared_flags.define_model(flags)
    flags.text("prompt", "The text to continue, which is printed too. Without it, the model starts a sentence.", "")
    flags.number("max_tokens", "The most tokens to add.", default=50)
    shared_flags.define_decoding(flags)


def run(arguments: SimpleNamespace) -> None:
    model, options = shared_flags.open_model(arguments), shared_flags.decoding_options(arguments)
    print(*model.generate([arguments.prompt], **options))
