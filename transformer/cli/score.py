"""Prints each pair's log-probability and number of target tokens, as JSON Lines.

Example:
  transformer score --workdir=workdirs/multi30k --data=crawled.tsv > scores.jsonl
"""

import itertools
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

    model, done = shared_flags.open_directed_model(arguments), 0
    corpora = shared_flags.open_data(arguments, model.config.data.source_language, model.config.data.target_language)
    with counting_lines():
        for pairs in windows(itertools.chain.from_iterable(corpora), lambda pair: len(pair[0]) + len(pair[1])):
            numbers = range(done + 1, done + len(pairs) + 1)
            for scored in model.score(pairs, line_numbers=numbers, **shared_flags.decoding_options(arguments)):
                print_json(scored._asdict())
            done += len(pairs)
