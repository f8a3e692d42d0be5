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
    flags.text("source_template", "Joins columns into the source, as in '{question} {context}' or '{1} {3}'.", "")
    flags.text("target_template", "Joins columns into the target.", "")


def run(arguments: SimpleNamespace) -> None:
    from transformer.console import log
    from transformer.corpora.corpus import is_blank, open_corpora

    languages = shared_flags.languages_of(arguments, "en", "de")
    templates = arguments.source_template, arguments.target_template
    for corpus in open_corpora(shared_flags.data_name(arguments), languages, templates=templates):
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
