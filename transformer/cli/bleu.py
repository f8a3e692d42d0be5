"""Scores a file of translations against a file of references, with no model.

Example:
  transformer bleu --hypothesis=system.de --reference=newstest2014.de --target_language=de
"""

from types import SimpleNamespace

from transformer.cli.command_line import Flags
from transformer.cli.printing import print_scores
from transformer.errors import UserError


def define_flags(flags: Flags) -> None:
    flags.text("hypothesis", "The translations, one a line and not tokenised.", required=True)
    flags.text("reference", "The references, one a line.", required=True)
    flags.text("target_language", "Their language, which decides how they are tokenised.", default="de")
    flags.switch("json", "Prints the scores as one JSON object.")


def run(arguments: SimpleNamespace) -> None:
    from transformer import storage
    from transformer.data.languages import language_code
    from transformer.data.text import read_lines
    from transformer.evaluation.scores import score_translations

    hypotheses, references = (list(read_lines(storage.locate(f))) for f in (arguments.hypothesis, arguments.reference))
    if len(hypotheses) != len(references):
        raise UserError(
            f"{arguments.hypothesis} has {len(hypotheses):,} lines but {arguments.reference} has {len(references):,}. "
            "They must match line by line, blank lines included."
        )
    print_scores(score_translations(hypotheses, references, language_code(arguments.target_language)), arguments.json)
