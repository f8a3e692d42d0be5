"""Learns a run's vocabulary from a sample of its training text."""

import collections
import dataclasses
import itertools
import random
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from transformer.console import log, progress_bar
from transformer.corpora.directions import balanced_weights
from transformer.data.cache import cached
from transformer.data.document_splits import DocumentSplits
from transformer.data.noise import Noise, noise_fingerprint
from transformer.data.splits import Splits
from transformer.tokenizers.protocol import SENTINELS, SYNTHETIC_TAG, language_tag
from transformer.tokenizers.sentencepiece import FILE, SentencePieceTokenizer

AnySplits = Splits | DocumentSplits


def train_tokenizer(splits: AnySplits) -> SentencePieceTokenizer:
    config = dataclasses.replace(splits.config, copy_noise=0.0)
    tags = [language_tag(languages.target) for languages in splits.directions if config.directions]
    tags += [SYNTHETIC_TAG] if config.synthetic else []
    tags += SENTINELS if config.needs_sentinels else []

    def learn(folder: Path) -> None:
        sentences, reserved = sample_sentences(splits), list(dict.fromkeys(tags))
        if config.vocabulary_type == "bpe":
            log.info(f"Learning a vocabulary of {config.vocab_size:,} from {sum(map(len, sentences)):,} characters.")
            vocabulary = SentencePieceTokenizer.learn(sentences, config.vocab_size, reserved)
        else:
            characters = set(itertools.chain.from_iterable(sentences)) if config.vocabulary_type == "char" else set()
            vocabulary = SentencePieceTokenizer.of_characters(characters, reserved)
        (folder / FILE).write_bytes(vocabulary.files[FILE])

    depends_on = [splits.fingerprint, config.vocabulary_type, config.vocab_size, config.vocabulary_sample]
    depends_on += [noise_fingerprint(config), tags]
    if config.temperature != 1:
        depends_on += [config.temperature, [corpus.weight for corpus in splits.corpora]]
    return SentencePieceTokenizer.load(epath.Path(cached(config.cache, "vocabulary", depends_on, learn) / FILE))


def sample_sentences(splits: AnySplits) -> list[str]:
    """At most `vocabulary_sample` sentences of all the languages, drawn evenly from the balanced directions."""
    config, dropped = splits.config, collections.Counter[str]()
    # What copy noise adds is random. Pieces learnt from it would be wasted, and it is copied best in small ones.
    noise = Noise(dataclasses.replace(config, copy_noise=0.0), variant=0)
    rng, size, repeats = random.Random(config.seed), config.vocabulary_sample, _repeats(splits)

    def sentences() -> Iterator[str]:
        owed = 0.0
        pairs = progress_bar("Sampling", noise(splits.training_pairs(dropped)), unit=" pairs", unit_scale=True)
        for index, pair in pairs:
            times, owed = divmod(owed + repeats[index], 1)
            yield from filter(None, (pair or ()) * int(times))

    reservoir: list[str] = []
    for index, sentence in enumerate(sentences()):
        if index < size:
            reservoir.append(sentence)
        elif (place := int(rng.random() * (index + 1))) < size:
            reservoir[place] = sentence
    if not reservoir:
        raise splits.nothing_left(dropped)
    return reservoir


def _repeats(splits: AnySplits) -> list[float]:
    """How often the temperature has each corpus's pairs count."""
    temperature = splits.config.temperature
    if temperature == 1 or isinstance(splits, DocumentSplits):
        return [1.0] * len(splits.corpora)
    corpora = splits.corpora
    sizes = collections.Counter(index for index, _ in splits.training_pairs(collections.Counter()))
    weights = balanced_weights(corpora, [sizes[index] for index in range(len(corpora))], temperature)
    return [weight / corpus.weight for corpus, weight in zip(corpora, weights, strict=True)]
