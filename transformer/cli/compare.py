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
    flags.texts("metric", "loss, or any that `bleu` has. It may be repeated. By default, the sweep's.", required=False)
    flags.switch("scaling", "Fits each variant's loss against compute, and gives its compute multiplier.")
    flags.texts("by", "With --scaling, a key whose values make a variant. It may be repeated.", required=False)
    flags.text("source", "The sources, one a line, for a metric of your own.")
    flags.texts("reference", "Scores all against this, and not the runs' own. It may be repeated.", required=False)
    flags.text("target_language", "The language of --reference. By default, the runs', or its script decides.")
    flags.text("page", "An .html file with the table, the curves, scores by length, and the sentences that differ.")
    flags.text(
        "format", "The table's: text, markdown, latex, paper, csv, json or html. By default, as --output ends, or text."
    )
    flags.text("columns", "The titles of the table's columns to show, with commas.")
    flags.texts("rename", "Gives a row another name in the table, as OLD:NEW. It may be repeated.", required=False)
    flags.texts("output", "A file for the table, or a .png, .svg or .pdf for the curves. It may be repeated.", False)
    flags.switch("json", "The same as --format=json.")


def run(arguments: SimpleNamespace) -> None:
    from transformer import storage
    from transformer.config.fields import listed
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
        **{
            name: getattr(arguments, name)
            for name in ("split", "baseline", "metric", "set", "source", "target_language", "scaling")
        },
        by=arguments.by or (),
        references=arguments.reference or (),
    )
    layout = {"columns": listed(arguments.columns or ""), "names": dict(map(_old_and_new, arguments.rename or ()))}
    table = comparison.table(asked or "text", **layout)  # type: ignore[arg-type]
    for path in suffixes:
        if path in formats:
            storage.write_output(path, comparison.table(str(formats[path]), **layout) + "\n")  # type: ignore[arg-type]
        else:
            comparison.curves().save(path)
    if arguments.page:
        storage.write_output(arguments.page, comparison.page())
    print(table)


def _old_and_new(text: str) -> tuple[str, str]:
    old, _, new = text.rpartition(":")
    if not (old and new):
        raise UserError(f"--rename is {text!r}. Give the row's name, a colon and its new name.")
    return old, new
