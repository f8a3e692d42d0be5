"""Each metric by its name."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from transformer import plugins
from transformer.config.metrics import ROUGE
from transformer.errors import UserError
from transformer.evaluation import sacre
from transformer.evaluation.error_rates import error_rate, exact_match
from transformer.evaluation.references import References
from transformer.evaluation.rouge import rouge
from transformer.evaluation.scorers import OfSentences, Scorer

_NO_SOURCES = "\nIts `sources` were None. If it needs them, name their file with --source."


def scorer_of(name: str, language: str, tokenize: str | None = None) -> Scorer:
    if plugins.is_plugin(name):
        return _own(name)
    if name in ROUGE:
        return rouge(name)
    makers: dict[str, Callable[[], Scorer]] = {
        "bleu": lambda: sacre.bleu(tokenize),
        "paper_bleu": lambda: sacre.paper_bleu(language),
        "token_bleu": sacre.token_bleu,
        "chrf": lambda: sacre.chrf(word_order=0),
        "chrf++": lambda: sacre.chrf(word_order=2),
        "ter": sacre.ter,
        "exact_match": exact_match,
        "wer": lambda: error_rate("wer"),
        "cer": lambda: error_rate("cer"),
    }
    return makers[name]()


def remembering(scorer: Scorer) -> Scorer:
    """Measures each text once, since a researcher's metric may be slow."""
    measure, known = scorer[0], dict[object, np.ndarray]()

    def once(hypotheses: Sequence[str], references: References) -> np.ndarray:
        key = tuple(hypotheses), *map(tuple, references.streams)
        return known[key] if key in known else known.setdefault(key, measure(hypotheses, references))

    return scorer._replace(values=once) if isinstance(scorer, OfSentences) else scorer._replace(counts=once)


def _own(name: str) -> OfSentences:
    function = plugins.load("metric", name)

    def values(hypotheses: Sequence[str], references: References) -> np.ndarray:
        sources = references.sources and list(references.sources)
        try:
            with plugins.explaining_mistakes():
                result = function(list(hypotheses), list(references.first), sources)
        except UserError as error:
            raise UserError(f"{error}{'' if sources else _NO_SOURCES}") from None
        try:
            numbers = np.asarray(result, float)
        except (TypeError, ValueError):
            numbers = np.array(math.nan)
        if numbers.shape not in ((), (len(hypotheses),)) or not np.isfinite(numbers).all():
            raise plugins.refusal(
                "metric", name, f"returns {result if isinstance(result, float) else plugins.describe(result)}"
            )
        return numbers

    return OfSentences(values)
