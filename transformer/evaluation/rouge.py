"""ROUGE from rouge-score, on the words of any script."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace

import numpy as np
import regex
import sentencex

from transformer.corpora.corpus import nfc
from transformer.corpora.languages import is_language, language_code
from transformer.errors import import_extra
from transformer.evaluation.references import References
from transformer.evaluation.scorers import OfSentences, require_short
from transformer.evaluation.scripts import UNSPACED

_LONGEST = 3000  # The library fills a table of one length by the other.
# From a letter or a digit: one character of an unspaced script with its marks, or else the rest of the word.
_WORD = regex.compile(rf"(?=[\p{{L}}\p{{N}}])(?:{UNSPACED}\p{{M}}*|(?:(?!{UNSPACED})[\p{{L}}\p{{M}}\p{{N}}])+)")
_ACCENTS_IN_ENGLISH = 0.002  # At most, as a share of the letters.


def rouge(name: str) -> OfSentences:
    """F1, against each sentence's best reference."""
    library = import_extra("rouge_score.rouge_scorer", extra="rouge", needed_by="ROUGE")

    def splitter(references: References) -> Callable[[str], list[str]]:
        """The library reads only a to z and digits. Published English scores are made so, even of a café."""
        return library.tokenizers.DefaultTokenizer().tokenize if _is_english(references) else _words

    def values(hypotheses: Sequence[str], references: References) -> np.ndarray:
        scorer = library.RougeScorer([name], tokenizer=SimpleNamespace(tokenize=splitter(references)))

        def f1(*texts: str) -> float:
            given, *right = (
                _sentence_a_line(one, references.language) if name == "rougeLsum" else one for one in texts
            )
            return 100 * scorer.score_multi(right, given)[name].fmeasure

        return np.array([f1(given, *right) for given, right in zip(hypotheses, references.of_each(), strict=True)])

    def check(hypotheses: Sequence[str], references: References) -> None:
        if name.startswith("rougeL"):
            require_short(name, _LONGEST, splitter(references), hypotheses, references)

    return OfSentences(values, check)


def _is_english(references: References) -> bool:
    beyond_ascii = references.writing.share_outside(str.isascii)
    if is_language(references.language):
        return language_code(references.language) == "en" and beyond_ascii < 0.5
    return beyond_ascii < _ACCENTS_IN_ENGLISH


def _words(text: str) -> list[str]:
    return _WORD.findall(nfc(text).lower())


def _sentence_a_line(text: str, language: str) -> str:
    """The library's own splitter needs a download."""
    code = language_code(language) if is_language(language) else "en"
    return text if "\n" in text.strip() else "\n".join(sentencex.segment(code, text))
