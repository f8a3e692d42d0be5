"""Prints a corpus's pairs, or its documents, as they are read, as JSON Lines, and counts them.

Example:
  transformer corpus --data=memory.tmx --source_language=en --target_language=fr | head
"""

from types import SimpleNamespace

from transformer.cli import shared_flags
from transformer.cli.command_line import Flags
from transformer.cli.printing import json_line, print_json
from transformer.errors import UserError


def define_flags(flags: Flags) -> None:
    shared_flags.define_data(flags)
    flags.text("source_template", "Joins columns into the source, as in '{question} {context}' or '{1} {3}'.", "")
    flags.text("target_template", "Joins columns into the target.", "")


def run(arguments: SimpleNamespace) -> None:
    is_asked_for = arguments.text or arguments.documents
    if is_asked_for and (arguments.source_language or arguments.source_template):
        raise UserError("--text and --documents are for running text, which has no source. Leave out one of the flags.")
    about_pairs = arguments.source_language is not None or arguments.target_language or arguments.source_template
    if is_asked_for or (not about_pairs and not arguments.target_template and _is_running_text(arguments)):
        _print_documents(arguments)
    else:
        _print_pairs(arguments)


def _is_running_text(arguments: SimpleNamespace) -> bool:
    from transformer.corpora.documents import looks_like_documents

    return looks_like_documents(shared_flags.data_name(arguments), shared_flags.languages_of(arguments, "en", "de"))


def _print_documents(arguments: SimpleNamespace) -> None:
    """A passage at a time, since a document may be a file of any size."""
    from transformer.console import log
    from transformer.corpora.documents import Format, open_documents

    arguments.target_template = arguments.target_template or None
    for corpus in open_documents(shared_flags.data_name(arguments), shared_flags.text_format(arguments, Format())):
        documents = characters = 0
        for text, starts, ends in corpus.passages():
            print('{"text": "' * starts + json_line(text)[1:-1], end='"}\n' * ends)
            documents, characters = documents + ends, characters + len(text)
        if not documents:
            raise UserError(f"{corpus.name} holds no text.")
        log.info(f"{corpus.name}: {documents:,} documents of running text, {characters:,} characters.")


def _print_pairs(arguments: SimpleNamespace) -> None:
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
                print_json(_as_json(*pair))
        if not printed:
            raise UserError(f"{corpus.name} holds no pairs; {skipped:,} were blank on one side or both.")
        log.info(f"{corpus.name}: {printed:,} pairs. Skipped: {skipped:,} blank on one side or both.")


def _as_json(source: str, target: str) -> dict[str, object]:
    record: dict[str, object] = {"source": source, "target": target}
    if hasattr(target, "rejected"):
        record["rejected"] = target.rejected
    if hasattr(source, "messages"):
        record["messages"] = [*source.messages, {"role": "assistant", "content": target}]
    return record
