"""Prints each pair with its log-probability and its number of target tokens, as JSON Lines.

Example:
  transformer score --workdir=workdirs/multi30k --data=crawled.tsv > scores.jsonl
"""

from types import SimpleNamespace

from transformer.cli import shared_flags
from transformer.cli.command_line import Flags
from transformer.cli.printing import print_json


def define_flags(flags: Flags) -> None:
    shared_flags.define_model(flags)
    shared_flags.define_data(flags)


def run(arguments: SimpleNamespace) -> None:
    from transformer.cli.streams import windows
    from transformer.console import counting_lines
    from transformer.corpora.languages import Languages, line_of
    from transformer.corpora.templates import Templates

    model = shared_flags.open_directed_model(arguments)
    data, options = model.config.data, shared_flags.decoding_options(arguments)
    templates = Templates(data.source_template, data.target_template)
    own = Languages(data.source_language, data.target_language)
    corpora = shared_flags.open_data(arguments, *own, templates.for_reading(own))
    records = (
        (line_of(record) or number, record[:2])
        for corpus in corpora
        for number, record in enumerate(corpus.examples(), 1)
    )
    with counting_lines():
        for window in windows(records, lambda item: sum(map(len, item[1]))):
            lines, pairs = zip(*window, strict=True)
            for (line, pair), scored in zip(window, model.score(pairs, line_numbers=lines, **options), strict=True):
                text = {"line": line, "source": pair[0], "target": pair[1]}
                print_json(text | scored._asdict() | {"unknown": scored.unknown})
