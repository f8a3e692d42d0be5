"""Sets runs, or a sweep's trials, side by side, and says which differences exceed the noise.

Example:
  transformer compare workdirs/table3 --output=table.tex --output=curves.png
"""

from types import SimpleNamespace

from transformer.cli.command_line import Flags
from transformer.errors import UserError


def define_flags(flags: Flags) -> None:
    flags.operands = "WORKDIR..."
    flags.text("split", "valid or test.", default="valid")
    flags.text(
        "baseline", "The name or the workdir of the run that the others are tested against. By default, the first."
    )
    flags.text("metric", "bleu, paper_bleu, token_bleu or chrf. By default, the sweep's sweep.metric, or bleu.")
    flags.text(
        "format", "The table's: text, markdown, latex, csv, json or html. By default, as --output ends, or text."
    )
    flags.texts("output", "A file for the table, or a .png, .svg or .pdf for the curves. It may be repeated.", False)
    flags.switch("json", "The same as --format=json.")


def run(arguments: SimpleNamespace) -> None:
    from transformer import storage
    from transformer.experiments import tables
    from transformer.experiments.comparing import compare
    from transformer.plots.figures import FORMATS, format_of

    if arguments.json and arguments.format not in (None, "json"):
        raise UserError(f"--json and --format={arguments.format} disagree. Give one.")
    asked = "json" if arguments.json else arguments.format and arguments.format.lower()
    asked = tables.BY_SUFFIX.get(asked, asked)
    suffixes = {path: format_of(path) for path in arguments.output or ()}
    formats = {path: asked or tables.BY_SUFFIX.get(end) for path, end in suffixes.items() if end not in FORMATS}
    if unknown := [path for path, format in formats.items() if not format]:
        known = ", ".join(f".{end}" for end in (*tables.BY_SUFFIX, *FORMATS))
        raise UserError(f"Cannot tell the format of {unknown[0]}. Give --format, or end its name in one of {known}.")

    comparison = compare(
        arguments.operands, split=arguments.split, baseline=arguments.baseline, metric=arguments.metric
    )
    table = comparison.table(asked or "text")
    for path in suffixes:
        if path in formats:
            storage.write_output(path, comparison.table(str(formats[path])) + "\n")
        else:
            comparison.curves().save(path)
    print(table)
