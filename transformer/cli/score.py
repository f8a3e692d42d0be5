"""Prints each pair, or each document, with its log-probability and its number of tokens, as JSON Lines.

Example:
  transformer score --workdir=workdirs/multi30k --data=crawled.tsv > scores.jsonl
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from transformer.cli import shared_flags
from transformer.cli.command_line import Flags
from transformer.cli.printing import print_json

Numbered = Iterator[tuple[int, tuple[str, str]]]


def define_flags(flags: Flags) -> None:
    shared_flags.define_model(flags)
    shared_flags.define_data(flags)


def run(arguments: SimpleNamespace) -> None:
    from transformer.cli.streams import windows
    from transformer.console import counting_lines

    model, options = shared_flags.open_directed_model(arguments), shared_flags.decoding_options(arguments)
    is_running_text = shared_flags.reads_documents(arguments, model)
    records = (_documents if is_running_text else _pairs)(arguments, model.config.data)
    score = model.score_examples if is_running_text else model.score
    with counting_lines():
        for window in windows(records, lambda item: sum(map(len, item[1]))):
            lines, pairs = zip(*window, strict=True)
            for (line, pair), scored in zip(window, score(pairs, line_numbers=lines, **options), strict=True):
                text = {"line": line, "source": pair[0], "target": pair[1]}
                print_json(text | scored._asdict() | {"unknown": scored.unknown})


def _pairs(arguments: SimpleNamespace, data: Any) -> Numbered:
    from transformer.corpora.languages import Languages, line_of
    from transformer.corpora.templates import Templates

    templates = Templates(data.source_template, data.target_template)
    own = Languages(data.source_language, data.target_language)
    for corpus in shared_flags.open_data(arguments, *own, templates.for_reading(own)):
        yield from ((line_of(record) or number, record[:2]) for number, record in enumerate(corpus.examples(), 1))


def _documents(arguments: SimpleNamespace, data: Any) -> Numbered:
    from transformer.corpora.documents import open_documents
    from transformer.corpora.passages import whole_documents

    corpora = open_documents(shared_flags.data_name(arguments), shared_flags.text_format(arguments, data))
    return enumerate((("", text) for one in corpora for text in whole_documents(one.passages())), 1)
