"""Each metric by its name."""

import contextlib
import importlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from transformer import plugins
from transformer.config.metrics import ROUGE, Metrics, is_better_low, is_learned
from transformer.errors import UserError
from transformer.evaluation import sacre
from transformer.evaluation.error_rates import error_rate, exact_match
from transformer.evaluation.references import References
from transformer.evaluation.rouge import rouge
from transformer.evaluation.scorers import OfSentences, Scorer, TooLong, require_references

_NO_SOURCES = "\nIts `sources` were None. If it needs them, name their file with --source."
_NO_REFERENCES = "\nIts `references` were None, because this text has none."

Texts = Sequence[str]


def scorer_of(name: str, language: str, tokenize: str | None = None) -> Scorer:
    if plugins.is_plugin(name):
        return _own(name)
    if is_learned(name):  # It runs a model, so its package stands above this one.
        kind, _, model = name.partition(":")
        return importlib.import_module(f"transformer.learned.{kind}").scorer(model)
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


def load_metric(name: str, language: str = "") -> Callable[..., list[float]]:
    """Any metric, as a function of (hypotheses, references, sources) that gives a score for each sentence."""
    scorer = scorer_of(name := Metrics(()).settle(name, "The metric"), language)

    def metric(hypotheses: Texts, references: Texts | None = None, sources: Texts | None = None) -> list[float]:
        given = [texts for texts in (hypotheses, references, sources) if texts is not None]
        if any(isinstance(texts, str) or len(texts) != len(hypotheses) for texts in given):
            raise UserError("A metric takes lists of texts, with one reference and one source for each hypothesis.")
        if references is None:
            require_references(name, scorer, "Pass one for each hypothesis.")
        against = References([] if references is None else [references], language, sources)
        return scorer.each(hypotheses, against).tolist() if len(hypotheses) else []

    return metric


def utilities(name: str, hypotheses: Texts, references: References) -> np.ndarray:
    """Each sentence's score, negated for an error rate, so that higher is always better.

    A runaway output that is too long for the metric gets the worst score.
    """
    scorer, sign = scorer_of(name, references.language), -1 if is_better_low(name) else 1
    with contextlib.suppress(TooLong):
        return sign * scorer.each(hypotheses, references)
    found = np.full(len(hypotheses), np.nan)
    for number, hypothesis in enumerate(hypotheses):
        with contextlib.suppress(TooLong):
            (found[number],) = sign * scorer.each([hypothesis], references.among([number]))
    return np.nan_to_num(found, nan=np.nanmin([*found, min(100 * sign, 0)]))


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
                result = function(list(hypotheses), list(references.first) or None, sources)
        except UserError as error:
            raise UserError(f"{error}{_NO_SOURCES * (not sources)}{_NO_REFERENCES * (not references.first)}") from None
        try:
            numbers = np.asarray(result, float)
        except (TypeError, ValueError):
            numbers = np.array(math.nan)
        if numbers.shape not in ((), (len(hypotheses),)) or not np.isfinite(numbers).all():
            raise plugins.refusal(
                "metric", name, f"returns {result if isinstance(result, float) else plugins.describe(result)}"
            )
        return numbers

    return OfSentences(values, needs_references=None)
