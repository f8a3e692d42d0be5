"""Prints a corpus's pairs as they are read, as JSON Lines, and counts them.

Example:
  transformer corpus --data=memory.tmx --source_language=en --target_language=fr | head
"""

from types import SimpleNamespace

from transformer.cli import shared_flags
from transformer.cli.command_line import Flags
from transformer.cli.printing import print_json
from transformer.errors import UserError


def define_flags(flags: Flags) -> None:
    shared_flags.define_data(flags)


def run(arguments: SimpleNamespace) -> None:
    from transformer.console import log
    from transformer.corpora.corpus import is_blank

    for corpus in shared_flags.open_data(arguments, "en", "de"):
        printed = skipped = 0
        for pair in corpus:
            if is_blank(pair, has_source=arguments.source_language != ""):
                skipped += 1
            else:
                printed += 1
                print_json({"source": pair[0], "target": pair[1]})
        if not printed:
            raise UserError(f"{corpus.name} holds no pairs; {skipped:,} were blank on one side or both.")
        log.info(f"{corpus.name}: {printed:,} pairs. Skipped: {skipped:,} blank on one side or both.")
