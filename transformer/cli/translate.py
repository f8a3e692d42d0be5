"""Translates text, one line out for each line in.

Example:
  echo "A dog runs." | transformer translate --workdir=workdirs/multi30k
"""

import itertools
from types import SimpleNamespace

from transformer.cli import shared_flags
from transformer.cli.command_line import Flags
from transformer.cli.printing import json_line
from transformer.errors import UserError


def define_flags(flags: Flags) -> None:
    shared_flags.define_model(flags)
    flags.text("input", "A text file, plain or compressed. By default, standard input.")
    flags.text("output", "The file to write, which appears only when it is complete. By default, standard output.")
    flags.number("nbest", "Prints JSON Lines with this many hypotheses for each line, and their scores.")
    flags.text("prefix", "Text that every translation must start with.", default="")
    flags.text("source_language", "For a multilingual model, the input's language. By default, the run's.")
    flags.text("target_language", "For a multilingual model, the language to write. By default, the run's.")
    flags.text("source_template", "Prompts a language model, as in 'Translate to German: {source}'.")
    shared_flags.define_examples(flags)
    shared_flags.define_splitting(flags)
    shared_flags.define_decoding(flags)


def run(arguments: SimpleNamespace) -> None:
    from transformer.cli.streams import input_windows, output_stream
    from transformer.console import counting_lines, progress_bar

    options = shared_flags.decoding_options(arguments) | {"prefix": arguments.prefix}
    if options.get("split_sentences") and arguments.nbest is not None:
        raise UserError("--nbest ranks the translations of one sentence. Leave out it or --split_sentences.")
    windows = input_windows(arguments.input)
    with output_stream(arguments.output) as output, counting_lines():
        translator = shared_flags.open_model(arguments)
        if arguments.source_template or shared_flags.is_prompted(arguments, translator):
            translator = shared_flags.prompted(arguments, translator)
        else:
            translator = translator.directed(arguments.source_language, arguments.target_language)
        done = 0
        delay = 1 if arguments.input else float("inf")
        with progress_bar("Translating", is_logged=False, unit=" lines", delay=delay) as bar:
            # The empty window checks the flags before anyone types a line.
            for window in itertools.chain([[]], windows):
                numbers = range(done + 1, done + len(window) + 1)
                if arguments.nbest is None:
                    lines = translator.translate(window, line_numbers=numbers, **options)
                else:
                    found = translator.nbest(window, arguments.nbest, line_numbers=numbers, **options)
                    lines = [
                        json_line({"source": source, "hypotheses": [one._asdict() for one in hypotheses]})
                        for source, hypotheses in zip(window, found, strict=True)
                    ]
                output.writelines(line + "\n" for line in lines)
                output.flush()
                done += len(window)
                bar.update(len(window))
