"""Scores a file of translations against files of references, with no model.

Example:
  transformer bleu --hypothesis=system.de --reference=newstest2014.de --target_language=de --metrics=bleu,chrf++,ter
"""

from types import SimpleNamespace

from transformer.cli import shared_flags
from transformer.cli.command_line import Flags
from transformer.cli.printing import print_scores


def define_flags(flags: Flags) -> None:
    flags.text("hypothesis", "The translations, one a line and not tokenised.", required=True)
    flags.texts(
        "reference",
        "The references: one a line, a table, or WMT's XML or SGML. It may be repeated. Most metrics need it.",
        required=False,
    )
    flags.text("source", "The sources, one a line, for COMET or a metric of your own.")
    flags.text(
        "target_language", "The references' language, or their column in a table. By default, their script decides."
    )
    shared_flags.define_metrics(flags)
    flags.switch("json", "Prints the scores as one JSON object.")


def run(arguments: SimpleNamespace) -> None:
    from transformer.config.metrics import USUAL, is_learned, metric_names
    from transformer.console import waiting
    from transformer.evaluation.references import read_references, read_system, read_unreferenced
    from transformer.evaluation.scores import score_translations

    metrics = USUAL if arguments.metrics is None else metric_names(arguments.metrics, "--metrics")
    if any(map(is_learned, metrics)):
        from transformer.sharding.runtime import tune_process

        tune_process()
    language = arguments.target_language or ""
    if arguments.reference:
        references = read_references(arguments.reference, language, arguments.source, arguments.tokenize)
        hypotheses = read_system(arguments.hypothesis, references, arguments.reference[0])
    else:
        hypotheses, references = read_unreferenced(arguments.hypothesis, language, arguments.source)
    with waiting("Scoring"):
        scores = score_translations(hypotheses, references, metrics, refuses_long=True)
    print_scores(scores, arguments.json)
