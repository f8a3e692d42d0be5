"""BLEU, chrF and TER from sacreBLEU, set up for the script of the text."""

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np
from sacrebleu.metrics import BLEU, CHRF, TER
from sacrebleu.metrics.base import Metric

from transformer.console import warn_once
from transformer.corpora.languages import language_code, script_of
from transformer.errors import UserError, one_line, suggest
from transformer.evaluation.references import References
from transformer.evaluation.scorers import OfCorpus, Unscorable, require_short, require_spaces
from transformer.evaluation.scripts import CHINESE, JAPANESE, KOREAN, OTHER_UNSPACED

_DOUBLE_QUOTE = re.compile("[“”„‟«»⹂〝〞〟＂]")
# sacreBLEU's default would make one token of a whole clause.
_TOKENISERS = {
    **dict.fromkeys(CHINESE, "zh"),
    **dict.fromkeys(JAPANESE, "ja-mecab"),
    **dict.fromkeys(KOREAN, "ko-mecab"),
    **dict.fromkeys(OTHER_UNSPACED, "char"),
}
_MOST_UNKNOWN_TO_MOSES = 0.01  # As a share of the letters. It takes each for punctuation.
_LONGEST_FOR_TER = 500  # Its search for shifts takes seconds on a line this long.


def bleu(tokenize: str | None) -> OfCorpus:
    if not tokenize:
        return _signed(lambda references: _usual_bleu(_TOKENISERS.get(_script(references), "13a")))
    known = {name.lower(): name for name in BLEU.TOKENIZERS}
    if not (chosen := known.get(tokenize.lower())):
        raise UserError(f"--tokenize is {tokenize!r}. {suggest(tokenize, known.values())}")
    try:
        metric = BLEU(tokenize=chosen, force=True)
    except Exception as error:  # Japanese and Korean need MeCab, and the spm tokenisers a download.
        raise UserError(f"sacreBLEU cannot set up --tokenize={chosen}: {one_line(error)}") from None
    return _signed(lambda _: metric)


def chrf(word_order: int) -> OfCorpus:
    metric = CHRF(word_order=word_order)
    return _signed(lambda _: metric)


def ter() -> OfCorpus:
    plain, asian = TER(), TER(normalized=True, asian_support=True)

    def metric_for(references: References) -> TER:
        return asian if _script(references) in (*CHINESE, "Jpan") else plain

    def check(hypotheses: Sequence[str], references: References) -> None:
        if references.writing.script not in ("Hani", "Jpan"):  # Asian support splits at Chinese characters alone.
            require_spaces("ter", references)
        tokenise = metric_for(references).tokenizer
        require_short("ter", _LONGEST_FOR_TER, lambda line: tokenise(line).split(), hypotheses, references)

    return _signed(metric_for)._replace(check=check)


def token_bleu() -> OfCorpus:
    """Unsmoothed BLEU-4 on words split at spaces, as Moses' multi-bleu.perl gives it."""
    metric = BLEU(tokenize="none", smooth_method="none", force=True)
    return _counted(lambda _: metric)._replace(check=lambda _, references: require_spaces("token_bleu", references))


def paper_bleu(language: str) -> OfCorpus:
    """After tensor2tensor's get_ende_bleu.sh: plain punctuation, Moses tokens, and hyphenated compounds split."""
    from sacremoses import MosesPunctNormalizer, MosesTokenizer

    code = language_code(language or "de")
    tokenizer, normalizer, on_tokens = MosesTokenizer(code), MosesPunctNormalizer(code), token_bleu()

    def tokenise(line: str) -> str:
        plain = normalizer.replace_unicode_punct(_DOUBLE_QUOTE.sub('"', line))
        return re.sub(r"(\S)-(\S)", r"\1 ##AT##-##AT## \2", tokenizer.tokenize(plain, return_str=True))

    def counts(hypotheses: Sequence[str], references: References) -> np.ndarray:
        streams = [[line and tokenise(line) for line in stream] for stream in references.streams]
        return on_tokens.counts(list(map(tokenise, hypotheses)), References(streams, language))

    def check(hypotheses: Sequence[str], references: References) -> None:
        require_spaces("paper_bleu", references)
        if references.writing.share_outside(set(tokenizer.IsAlnum).__contains__) > _MOST_UNKNOWN_TO_MOSES:
            raise Unscorable(
                "paper BLEU needs Moses' tokeniser, which breaks up this script's words. Use bleu or chrf."
            )

    return on_tokens._replace(counts=counts, check=check)


def _script(references: References) -> str:
    """The language tells Japanese from Chinese more surely, but it may be missing, or be the name of a column."""
    named = script_of(references.language)
    return named if named in _TOKENISERS else references.writing.script


@functools.cache
def _usual_bleu(tokeniser: str) -> BLEU:
    try:
        return BLEU(tokenize=tokeniser, force=True)
    except RuntimeError:  # MeCab is not installed.
        warn_once(f"BLEU is on characters. For sacreBLEU's usual tokens, run: pip install 'sacrebleu[{tokeniser[:2]}]'")
        return BLEU(tokenize="char", force=True)


def _counted(metric_for: Callable[[References], Metric]) -> OfCorpus:
    """The two steps of corpus_score, which itself would hold the n-grams of every reference at once."""

    def counts(hypotheses: Sequence[str], references: References) -> np.ndarray:
        extract, both = (
            metric_for(references)._extract_corpus_statistics,
            zip(hypotheses, references.of_each(), strict=True),
        )
        return np.array([extract([given], [[one] for one in right])[0] for given, right in both])

    def of_totals(totals: np.ndarray, references: References) -> float:
        return float(metric_for(references)._compute_score_from_stats(totals.tolist()).score)

    def of_a_sentence(own: np.ndarray, references: References) -> float:
        """As sacreBLEU's sentence_bleu, BLEU is smoothed, and leaves out the orders that a short sentence lacks."""
        if not isinstance(metric_for(references), BLEU):
            return of_totals(own, references)
        length, right_length, *ngrams = own.tolist()
        return float(BLEU.compute_bleu(ngrams[:4], ngrams[4:], length, right_length, "exp", None, True).score)

    return OfCorpus(counts, of_totals, of_a_sentence=of_a_sentence)


def _signed(metric_for: Callable[[References], Metric]) -> OfCorpus:
    def signature(references: References) -> str:
        signed, numbers = metric_for(references).get_signature(), set(map(len, references.of_each()))
        signed.update("nrefs", numbers.pop() if len(numbers) == 1 else "var")  # The metric knows only the last line's.
        return str(signed)

    return _counted(metric_for)._replace(signature=signature)
