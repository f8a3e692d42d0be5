"""Each metric, from its reference library."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from sacrebleu.metrics import BLEU, CHRF, TER

from transformer import plugins
from transformer.config.metrics import ROUGE
from transformer.console import warn_once
from transformer.corpora.languages import language_code, script_of
from transformer.errors import UserError, import_extra, one_line, suggest
from transformer.evaluation.error_rates import ErrorRate
from transformer.evaluation.references import References

_DOUBLE_QUOTE = re.compile("[“”„‟«»⹂〝〞〟＂]")
# Scripts with no spaces between words. sacreBLEU's default would make one token of a whole clause.
_TOKENISERS = {
    **dict.fromkeys(("Hans", "Hant", "Hani"), "zh"),
    **dict.fromkeys(("Jpan", "Hira", "Kana"), "ja-mecab"),
    **dict.fromkeys(("Kore", "Hang"), "ko-mecab"),
    **dict.fromkeys(("Thai", "Khmr", "Laoo", "Mymr", "Tibt", "Yiii"), "char"),
}


class OfCorpus(NamedTuple):
    """One of sacreBLEU's metrics, and what is done to both sides before it sees them."""

    metric: BLEU | CHRF | TER
    prepare: Callable[[str], str] = str

    def prepared(self, lines: Sequence[Any]) -> list[Any]:
        return [line and self.prepare(line) for line in lines]

    def score(self, hypotheses: Sequence[str], references: References) -> float:
        return self.metric.corpus_score(self.prepared(hypotheses), list(map(self.prepared, references.streams))).score


class OfSentences(NamedTuple):
    """The mean of a value for each sentence. A researcher's metric may give just one, for the whole text."""

    values: Callable[[Sequence[str], References], np.ndarray]

    def score(self, hypotheses: Sequence[str], references: References) -> float:
        return float(self.values(hypotheses, references).mean())


Scorer = OfCorpus | OfSentences | ErrorRate


def scorer_of(name: str, language: str, tokenize: str | None = None) -> Scorer:
    if plugins.is_plugin(name):
        return _own(name)
    if name in ROUGE:
        return _rouge(name)
    if name in ("wer", "cer"):
        return ErrorRate(of_characters=name == "cer")
    if name == "exact_match":
        return OfSentences(_exact_matches)
    if name == "bleu":
        return OfCorpus(_sacrebleu(language, tokenize))
    if name in ("chrf", "chrf++"):
        return OfCorpus(CHRF(word_order=name.count("+")))
    if name == "ter":
        return OfCorpus(TER())
    # Unsmoothed BLEU-4 on words split at spaces, as Moses' multi-bleu.perl gives it.
    on_tokens = BLEU(tokenize="none", smooth_method="none", force=True)
    return OfCorpus(on_tokens, _as_the_paper(language_code(language)) if name == "paper_bleu" else str)


def _sacrebleu(language: str, tokenize: str | None) -> BLEU:
    known = {name.lower(): name for name in BLEU.TOKENIZERS}
    if tokenize and tokenize.lower() not in known:
        raise UserError(f"--tokenize is {tokenize!r}. {suggest(tokenize, known.values())}")
    chosen = known[tokenize.lower()] if tokenize else _TOKENISERS.get(script_of(language), "13a")
    try:
        return BLEU(tokenize=chosen, force=True)
    except Exception as error:  # Japanese and Korean need MeCab, and the spm tokenisers a download.
        if tokenize:
            raise UserError(f"sacreBLEU cannot set up --tokenize={chosen}: {one_line(error)}") from None
        warn_once(f"BLEU is on characters. For sacreBLEU's usual tokens, run: pip install 'sacrebleu[{chosen[:2]}]'")
        return BLEU(tokenize="char", force=True)


def _as_the_paper(language: str) -> Callable[[str], str]:
    """After tensor2tensor's get_ende_bleu.sh: plain punctuation, Moses tokens, and hyphenated compounds split."""
    from sacremoses import MosesPunctNormalizer, MosesTokenizer

    tokenizer, normalizer = MosesTokenizer(language), MosesPunctNormalizer(language)

    def tokenise(line: str) -> str:
        plain = normalizer.replace_unicode_punct(_DOUBLE_QUOTE.sub('"', line))
        return re.sub(r"(\S)-(\S)", r"\1 ##AT##-##AT## \2", tokenizer.tokenize(plain, return_str=True))

    return tokenise


def _exact_matches(hypotheses: Sequence[str], references: References) -> np.ndarray:
    def words(line: str) -> list[str]:
        return unicodedata.normalize("NFC", line).split()

    both = zip(hypotheses, references.of_each(), strict=True)
    return np.array([100.0 * (words(given) in map(words, right)) for given, right in both])


def _rouge(name: str) -> OfSentences:
    """F1, against each sentence's best reference."""
    library = import_extra("rouge_score.rouge_scorer", extra="rouge", needed_by="ROUGE")
    scorer = library.RougeScorer([name], tokenizer=library.tokenizers.DefaultTokenizer(use_stemmer=False))

    def values(hypotheses: Sequence[str], references: References) -> np.ndarray:
        both = zip(references.of_each(), hypotheses, strict=True)
        return np.array([100 * scorer.score_multi(right, given)[name].fmeasure for right, given in both])

    return OfSentences(values)


def _own(name: str) -> OfSentences:
    function = plugins.load("metric", name)

    def values(hypotheses: Sequence[str], references: References) -> np.ndarray:
        with plugins.explaining_mistakes():
            result = function(list(hypotheses), list(references.first), references.sources and list(references.sources))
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
