"""BLEU three ways, and chrF."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from transformer.console import log
from transformer.errors import UserError


def score_translations(hypotheses: Sequence[str], references: Sequence[str], language: str) -> dict[str, Any]:
    """Scores the text as it is written, blank lines included, as sacreBLEU's own command does.

    `language` is a two-letter code, which chooses the tokenisers.
    """
    if len(hypotheses) != len(references):
        raise UserError(
            f"There are {len(hypotheses):,} hypotheses and {len(references):,} references. They must pair up."
        )
    if not references:
        raise UserError("There is nothing to score: the references are empty.")
    for kind, lines in (("references", references), ("hypotheses", hypotheses)):
        if count := sum(not unicodedata.is_normalized("NFC", line) for line in lines):
            log.warning(f"{count:,} {kind} are not in Unicode NFC. They are scored as written, as sacreBLEU does.")
    bleu = _sacrebleu(language)
    return {
        "bleu": bleu.corpus_score(hypotheses, [references]).score,
        "chrf": CHRF().corpus_score(hypotheses, [references]).score,
        "signature": str(bleu.get_signature()),
        "paper_bleu": paper_bleu(hypotheses, references, language),
        "token_bleu": token_bleu(hypotheses, references),
        "sentences": len(references),
    }


def token_bleu(hypotheses: Sequence[str], references: Sequence[str]) -> float:
    """Unsmoothed BLEU-4 on words split at spaces, as Moses' multi-bleu.perl gives it."""
    return BLEU(tokenize="none", smooth_method="none", force=True).corpus_score(hypotheses, [references]).score


def paper_bleu(hypotheses: Sequence[str], references: Sequence[str], language: str) -> float:
    """The paper's BLEU, after tensor2tensor's get_ende_bleu.sh: Moses tokens, with hyphenated compounds split."""
    from sacremoses import MosesPunctNormalizer, MosesTokenizer

    tokenizer, normalizer = MosesTokenizer(language), MosesPunctNormalizer(language)

    def tokenise(line: str) -> str:
        return re.sub(r"(\S)-(\S)", r"\1 ##AT##-##AT## \2", tokenizer.tokenize(line, return_str=True))

    return token_bleu(
        [tokenise(normalizer.replace_unicode_punct(line)) for line in hypotheses], list(map(tokenise, references))
    )


def _sacrebleu(language: str) -> BLEU:
    try:
        return BLEU(trg_lang=language, force=True)
    except RuntimeError:  # Japanese and Korean need MeCab.
        log.warning(f"BLEU is on characters. For sacreBLEU's usual tokens, run: pip install 'sacrebleu[{language}]'")
        return BLEU(tokenize="char", force=True)
