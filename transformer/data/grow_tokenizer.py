"""Grows a given vocabulary by what a run needs: characters, languages, sentinels and `data.add_pieces`."""

import collections
import itertools
import json
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from transformer.console import progress_bar
from transformer.corpora.preferences import Chosen
from transformer.data.cache import cached
from transformer.data.noise import Noise, noise_fingerprint
from transformer.data.tokenising import chunks
from transformer.data.train_tokenizer import AnySplits, sample_sentences
from transformer.errors import UserError
from transformer.tokenizers.growth import BYTE, Growth, learn_merges
from transformer.tokenizers.protocol import SENTINELS, Tokenizer, framing_of

_LONGEST_WORD = 64  # Characters. Some scripts have no spaces.


def grow_tokenizer(tokenizer: Tokenizer, splits: AnySplits) -> Tokenizer:
    config = splits.config
    framings = [framing_of(config.towards(*languages)) for languages in splits.directions]

    def find(folder: Path) -> None:
        growth = _what_is_missing(tokenizer, splits, ["".join(one) for one in framings])
        if config.add_pieces:
            growth = _with_subwords(growth, tokenizer, sample_sentences(splits), config.add_pieces)
        (folder / "growth.json").write_text(json.dumps(growth[:3]))

    growth = Growth()
    if config.add_pieces or not tokenizer.spells_everything:
        depends_on = [splits.fingerprint, tokenizer.sha256, noise_fingerprint(config), config.variants, framings]
        folder = cached(config.cache, "growth", [depends_on, config.add_pieces, config.vocabulary_sample], find)
        growth = Growth(*json.loads((folder / "growth.json").read_bytes()))
    needs_sentinels = config.needs_sentinels and tokenizer.own_mask is None
    sentinels = [name for name in SENTINELS if not tokenizer.has(name)] if needs_sentinels else []
    growth = growth._replace(languages=tokenizer.missing_languages(config), sentinels=sentinels)
    return tokenizer.grown(growth) if any(growth) else tokenizer


def _what_is_missing(tokenizer: Tokenizer, splits: AnySplits, framings: list[str]) -> Growth:
    if tokenizer.spells_everything:
        return Growth()
    missing, dropped, loses_spaces = tokenizer.missing_pieces(framings, "source"), collections.Counter[str](), False
    for variant in range(splits.config.variants):
        pairs = Noise(splits.config, variant)(splits.training_pairs(dropped))
        for _, chunk in chunks(iter(progress_bar("Spelling", pairs, unit=" pairs", unit_scale=True)), dropped):
            sources, targets = zip(*chunk, strict=True)
            targets += tuple(one.rejected for one in targets if isinstance(one, Chosen))
            missing |= tokenizer.missing_pieces(sources, "source") | tokenizer.missing_pieces(targets, "target")
            loses_spaces = loses_spaces or tokenizer.loses_spaces(targets)
    return Growth(sorted(missing), keeps_spaces=loses_spaces)


def _with_subwords(growth: Growth, tokenizer: Tokenizer, sentences: list[str], count: int) -> Growth:
    """A letter that is spelt in bytes comes first, and counts among them, because no subword could hold it."""
    words = _words(sentences)
    letters = collections.Counter[str]()
    for word, times in words.items():
        letters.update(dict.fromkeys(word, times))
    ranked = [letter for letter, _ in sorted(letters.items(), key=lambda item: (-item[1], item[0]))]
    spelt = zip(ranked, tokenizer.encode(ranked), strict=True)
    in_bytes = [letter for letter, ids in spelt if any(map(BYTE.fullmatch, tokenizer.pieces(ids)))][:count]
    growth = growth._replace(characters=[*growth.characters, *in_bytes])

    grown = tokenizer.grown(growth) if growth.characters else tokenizer
    spellings = collections.Counter[tuple[str, ...]]()
    for parts, times in zip(grown.spellings(list(words)), words.values(), strict=True):
        for part in parts:
            spellings[part] += times
    merges = learn_merges(spellings, count - len(in_bytes), set(grown.pieces(range(grown.size))))
    if (found := len(in_bytes) + len(merges)) < count:
        raise UserError(f"data.add_pieces is {count:,}, but data.train has only {found:,} new subwords. Lower it.")
    return growth._replace(merges=merges)


def _words(sentences: Iterable[str]) -> collections.Counter[str]:
    """Runs of letters with their marks, so that no subword takes in punctuation or digits."""

    def runs(text: str) -> Iterator[str]:
        for is_word, letters in itertools.groupby(text, lambda letter: unicodedata.category(letter)[0] in "LM"):
            word = "".join(letters) if is_word else ""
            yield from (word[start : start + _LONGEST_WORD] for start in range(0, len(word), _LONGEST_WORD))

    words = collections.Counter[str]()
    for text, times in collections.Counter(text for sentence in sentences for text in sentence.split()).items():
        for word in runs(text):
            words[word] += times
    return words
