"""Sets runs, a sweep's trials or other systems' files side by side, and says which differences exceed the noise.

Example:
  transformer compare workdirs/table3 --output=table.tex --output=curves.png
  transformer compare workdirs/multi30k other-system.de --page=analysis.html
"""

from types import SimpleNamespace

from transformer.cli.command_line import Flags
from transformer.errors import UserError


def define_flags(flags: Flags) -> None:
    flags.operands = "WORKDIR_OR_FILE..."
    flags.text("split", "valid or test.", default="valid")
    flags.text(
        "baseline", "The name or the workdir of the run that the others are tested against. By default, the first."
    )
    flags.text("set", "One named set or direction, such as news, en-fr or news.en-fr. By default, the first set.")
    flags.text("metric", "Any one that `bleu` has. By default, the sweep's sweep.metric, train.best_by, or bleu.")
    flags.texts("reference", "Scores all against this, and not the runs' own. It may be repeated.", required=False)
    flags.text("target_language", "The language of --reference. By default, the runs', or its script decides.")
    flags.text("page", "An .html file with the table, the curves, scores by length, and the sentences that differ.")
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
    if arguments.page and format_of(arguments.page) not in ("html", "htm"):
        raise UserError(f"--page is {arguments.page}. End its name in .html.")

    comparison = compare(
        arguments.operands,
        **{name: getattr(arguments, name) for name in ("split", "baseline", "metric", "set", "target_language")},
        references=arguments.reference or (),
    )
    table = comparison.table(asked or "text")
    for path in suffixes:
        if path in formats:
            storage.write_output(path, comparison.table(str(formats[path])) + "\n")
        else:
            comparison.curves().save(path)
    if arguments.page:
        storage.write_output(arguments.page, comparison.page())
    print(table)
