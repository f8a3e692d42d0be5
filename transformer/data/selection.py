"""Which pairs are trained on, and which are held out."""

import collections
import functools
import hashlib
import heapq
import random
import re
from collections.abc import Iterator

from transformer.config.schema import DataConfig
from transformer.console import progress_bar
from transformer.data.corpus import Corpus, nfc, open_corpora
from transformer.data.languages import Languages, Pair
from transformer.errors import UserError

SPLITS = ("valid", "test")


def is_blank(pair: Pair, has_source: bool) -> bool:
    return not pair[1].strip() or (has_source and not pair[0].strip())


class Selection:
    """The text that a config names. Nothing is parsed until it is asked for."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.languages = Languages(config.source_language, config.target_language)
        self._has_source = bool(config.source_language)
        self.corpora = self._open(config.train)
        self._holdout_sizes: dict[str, int] = {}
        self._named: dict[str, list[Corpus]] = {}
        for split in SPLITS:
            name = getattr(config, split)
            if name.startswith("holdout:"):
                if not re.fullmatch(r"holdout:0*[1-9]\d*", name):
                    raise UserError(f"data.{split} is {name!r}. Give a number of sentences, as in holdout:1000.")
                self._holdout_sizes[split] = int(name.removeprefix("holdout:"))
            elif name:
                self._named[split] = self._open(name)

    @functools.cached_property
    def fingerprint(self) -> object:
        """Differs whenever the selected pairs might."""
        config = self.config
        corpora = {
            split: [c.fingerprint() for c in named] for split, named in {"train": self.corpora, **self._named}.items()
        }
        return [corpora, self._holdout_sizes, self.languages, config.seed, config.drop_duplicates, config.drop_overlap]

    @functools.cached_property
    def held_out(self) -> dict[str, list[Pair]]:
        """The validation and test pairs. Those from a named corpus are all kept, exactly as written."""
        splits = {split: [pair for c in named for pair in c.as_written()] for split, named in self._named.items()}
        for split, pairs in splits.items():
            if all(is_blank(pair, self._has_source) for pair in pairs):
                name = getattr(self.config, split)
                raise UserError(f"data.{split} ({name}) holds no pairs. Name another corpus, or leave it empty.")
        splits |= {split: self._hold_out(split, size) for split, size in self._holdout_sizes.items()}
        return {split: splits[split] for split in SPLITS if split in splits}

    def training_pairs(self, dropped: collections.Counter[str]) -> Iterator[tuple[int, Pair]]:
        """Each pair that is kept, after the index of its corpus. Counts the others by reason."""
        excluded = {
            self._source(pair): "held out" if split in self._holdout_sizes else f"source is in data.{split}"
            for split, pairs in self.held_out.items()
            if split in self._holdout_sizes or self.config.drop_overlap
            for pair in pairs
        }
        seen: set[bytes] = set()
        for index, corpus in enumerate(self.corpora):
            for pair in corpus:
                reason = "blank" if is_blank(pair, self._has_source) else excluded.get(self._source(pair))
                if not reason and self.config.drop_duplicates:
                    digest = self._digest("\0".join(pair))
                    reason = "duplicate" if digest in seen else None
                    seen.add(digest)
                if reason:
                    dropped[reason] += 1
                else:
                    yield index, pair

    def sample(self) -> list[str]:
        """At most `vocabulary_sample` sentences of both languages, drawn evenly from all the training pairs."""
        rng, size, dropped = random.Random(self.config.seed), self.config.vocabulary_sample, collections.Counter[str]()
        pairs = progress_bar("Sampling", self.training_pairs(dropped), unit=" pairs", unit_scale=True)
        reservoir: list[str] = []
        for index, sentence in enumerate(sentence for _, pair in pairs for sentence in pair if sentence):
            if index < size:
                reservoir.append(sentence)
            elif (place := int(rng.random() * (index + 1))) < size:
                reservoir[place] = sentence
        if not reservoir:
            raise self.nothing_left(dropped)
        return reservoir

    def nothing_left(self, dropped: collections.Counter[str]) -> UserError:
        if not dropped:
            return UserError(f"data.train ({self.config.train}) is empty. Name a corpus that holds pairs.")
        return UserError(
            f"No pair of data.train ({self.config.train}) is left to train on. Dropped: {describe(dropped)}. "
            "Check the corpus, the holdout's size, and data.max_length."
        )

    def _hold_out(self, split: str, size: int) -> list[Pair]:
        """The sources with the lowest hashes for validation and the highest for test, so neither affects the other."""
        sign = -1 if split == "valid" else 1
        heap: list[int] = []
        chosen: dict[int, Pair] = {}
        for corpus in self.corpora:
            for pair in progress_bar("Holding out", iter(corpus), unit=" pairs", unit_scale=True):
                rank = sign * int.from_bytes(self._digest(self._source(pair)))
                if rank in chosen or is_blank(pair, self._has_source) or (len(heap) == size and rank < heap[0]):
                    continue
                chosen[rank] = pair
                heapq.heappush(heap, rank)
                if len(heap) > size:
                    del chosen[heapq.heappop(heap)]
        if len(chosen) < size:
            raise UserError(
                f"data.{split} is holdout:{size}, but data.train has only {len(chosen):,} different source sentences. "
                "Hold out fewer."
            )
        return list(chosen.values())

    def _source(self, pair: Pair) -> str:
        return nfc(pair[0] or pair[1]).strip()

    def _digest(self, text: str) -> bytes:
        return hashlib.blake2b(text.encode(), digest_size=8, salt=self.config.seed.to_bytes(4)).digest()

    def _open(self, names: str) -> list[Corpus]:
        return open_corpora(names, self.languages, self.config.root, self.config.download)


def describe(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in dropped.items() if count) or "none"
