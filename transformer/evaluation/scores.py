"""Scores a text by several metrics."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from transformer.config.metrics import USUAL, key_of
from transformer.console import log, warn_once
from transformer.errors import UserError
from transformer.evaluation.metrics import scorer_of
from transformer.evaluation.references import References
from transformer.evaluation.scorers import OfCorpus, Scorer, TooLong, Unscorable, require_references


def scorers_of(metrics: Sequence[str], language: str, tokenize: str | None = None) -> dict[str, Scorer]:
    if not metrics:
        raise UserError("--metrics names none. Give a list such as bleu,chrf++.")
    if tokenize and "bleu" not in metrics:
        raise UserError("--tokenize is for BLEU alone. Add bleu to --metrics, or leave it out.")
    named = {key_of(name): name for name in metrics}
    for name in set(metrics) - set(named.values()):
        raise UserError(f"{name} and {named[key_of(name)]} would both be reported as {key_of(name)}. Keep one.")
    return {key: scorer_of(name, language, tokenize) for key, name in named.items()}


def require_scorable(references: References, metrics: Sequence[str]) -> None:
    """For metrics that long work depends on, before it starts."""
    for name in metrics:
        scorer_of(name, references.language).check((), references)


def score_translations(
    hypotheses: Sequence[str], references: References, metrics: Sequence[str] = USUAL, refuses_long: bool = False
) -> dict[str, Any]:
    """Scores the text as it is written, blank lines included, as sacreBLEU's own command does.

    A metric that cannot score the text is left out, so that one runaway output does not end a training run.
    """
    if references.streams and len(hypotheses) != len(references.first):
        counts = f"{len(hypotheses):,} hypotheses and {len(references.first):,} references"
        raise UserError(f"There are {counts}. They must pair up.")
    if not (count := len(hypotheses)):
        raise UserError(
            f"There is nothing to score: the {'references' if references.streams else 'hypotheses'} are empty."
        )
    every_scorer = scorers_of(metrics, references.language, references.tokenize)
    for name, scorer in () if references.streams else every_scorer.items():
        require_references(name, scorer, "Name their file with --reference.")
    scorers = _able(every_scorer, hypotheses, references, refuses_long)
    scores: dict[str, Any] = {name: scorer.score(hypotheses, references) for name, scorer in scorers.items()}
    signatures = {name: scorer.signature(references) for name, scorer in scorers.items() if scorer.signature}
    if any(isinstance(scorers[name], OfCorpus) for name in signatures):
        _warn_of_decomposed_text(hypotheses, references)
    of_bleu = {"signature": signatures["bleu"]} if "bleu" in signatures else {}
    return scores | of_bleu | {"signatures": signatures, "sentences": count}


def _able(
    scorers: dict[str, Scorer], hypotheses: Sequence[str], references: References, refuses_long: bool
) -> dict[str, Scorer]:
    """Those that can score this text, if any can."""
    refusals = {}
    for name, scorer in scorers.items():
        try:
            scorer.check(hypotheses, references)
        except Unscorable as refusal:
            refusals[name] = refusal
    unasked = USUAL if scorers.keys() >= set(USUAL) else ()
    for name, reason in refusals.items():
        if len(refusals) == len(scorers) or (refuses_long and isinstance(reason, TooLong)):
            raise reason
        if name not in unasked:
            warn_once(f"{name} is left out. {reason}")
    return {name: scorer for name, scorer in scorers.items() if name not in refusals}


def _warn_of_decomposed_text(hypotheses: Sequence[str], references: References) -> None:
    every_reference = [line for lines in references.of_each() for line in lines]
    for kind, lines in (("references", every_reference), ("hypotheses", hypotheses)):
        if count := sum(not unicodedata.is_normalized("NFC", line) for line in lines):
            log.warning(f"{count:,} {kind} are not in Unicode NFC. sacreBLEU's metrics score them as written.")
