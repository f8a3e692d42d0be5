"""The two forms that a metric takes, and the ways in which it refuses a text."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from transformer.config.metrics import TITLES, title_of
from transformer.errors import UserError
from transformer.evaluation.references import References

OfText = Callable[[Sequence[str], References], np.ndarray]


class Unscorable(UserError):
    """One metric has no right value for a text, though others may."""


class TooLong(Unscorable):
    """A line is past a metric's limit."""


def _accept(hypotheses: Sequence[str], references: References) -> None:
    pass


class OfCorpus(NamedTuple):
    """A function of the totals of a few counts for each sentence."""

    counts: OfText
    of_totals: Callable[[np.ndarray, References], float]
    check: Callable[[Sequence[str], References], None] = _accept
    signature: Callable[[References], str] | None = None
    of_a_sentence: Callable[[np.ndarray, References], float] | None = None  # If it is another function.
    needs_references: bool = True
    forget: Callable[[], None] = lambda: None

    def score(self, hypotheses: Sequence[str], references: References) -> float:
        self.check(hypotheses, references)
        return self.of_totals(self.counts(hypotheses, references).sum(axis=0), references)

    def each(self, hypotheses: Sequence[str], references: References) -> np.ndarray:
        self.check(hypotheses, references)
        function = self.of_a_sentence or self.of_totals
        return np.array([function(counts, references) for counts in self.counts(hypotheses, references)])


class OfSentences(NamedTuple):
    """The mean of a value for each sentence. A researcher's metric may give just one, for the whole text."""

    values: OfText
    check: Callable[[Sequence[str], References], None] = _accept
    signature: Callable[[References], str] | None = None
    needs_references: bool | None = True  # Of a researcher's metric, it is not known.
    forget: Callable[[], None] = lambda: None  # Whatever it has kept of earlier texts.

    def score(self, hypotheses: Sequence[str], references: References) -> float:
        self.check(hypotheses, references)
        return float(self.values(hypotheses, references).mean())

    def each(self, hypotheses: Sequence[str], references: References) -> np.ndarray:
        self.check(hypotheses, references)
        if (values := self.values(hypotheses, references)).ndim:
            return values
        return np.array([self.values([one], references.among([n])).mean() for n, one in enumerate(hypotheses)])


Scorer = OfCorpus | OfSentences


def require_references(name: str, scorer: Scorer, remedy: str) -> None:
    """For a text that has none."""
    if scorer.needs_references:
        raise UserError(f"{title_of(name)} needs references. {remedy}")


def require_spaces(name: str, references: References) -> None:
    if not references.writing.has_spaces:
        raise Unscorable(f"{TITLES[name]} cannot find the words in a script without spaces. Use bleu, chrf or cer.")


def require_short(
    name: str, most: int, split: Callable[[str], Sequence[str]], hypotheses: Sequence[str], references: References
) -> None:
    """`split` gives a line's words, or its characters for CER."""
    unit = "characters" if name == "cer" else "words"
    for kind, lines in [*(("reference", stream) for stream in references.streams), ("hypothesis", hypotheses)]:
        for number, line in enumerate(lines, 1):
            if len(line or "") > most and (length := len(split(line))) > most:
                raise TooLong(
                    f"{TITLES[name]} reads at most {most:,} {unit} a line, but {kind} {number:,} has {length:,}. "
                    "Split the long lines, or use another metric, such as chrf."
                )
