"""Which pairs are trained on, and which are held out."""

import collections
import dataclasses
import functools
import hashlib
import heapq
import re
from collections.abc import Iterator, Sequence

from transformer.config.schema import DataConfig
from transformer.console import progress_bar
from transformer.corpora.corpus import Corpus, is_blank, nfc
from transformer.corpora.directions import open_in_directions
from transformer.corpora.languages import Languages, Pair, Record
from transformer.corpora.names import named_sets
from transformer.corpora.preferences import Chosen
from transformer.corpora.prompts import open_prompts
from transformer.corpora.sets import TextSet, read_set
from transformer.errors import UserError

SPLITS = ("valid", "test")
Holdout = int  # So many source sentences.
OVERLAP = "source is in data.{}"
_MOST_REFERENCES = 16  # A crawled corpus has thousands of targets for its commonest sources.


class Splits:
    """The text that a config names. Nothing is parsed until it is asked for."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.directions = [Languages(*sides) for sides in config.every_direction]
        self._has_source = bool(config.source_language)
        synthetic = self._open(config.synthetic) if config.synthetic else []
        real = [one for one in self._open(config.train) if all(one.name != other.name for other in synthetic)]
        self.corpora = [*real, *(dataclasses.replace(corpus, is_synthetic=True) for corpus in synthetic)]
        self._sets = {split: self._open_sets(split) for split in SPLITS if getattr(config, split)}

    @functools.cached_property
    def fingerprint(self) -> object:
        """Differs whenever the selected pairs might."""

        def of(corpora: Sequence[Corpus] | Holdout) -> object:
            if isinstance(corpora, Holdout):
                return corpora
            return [(corpus.fingerprint(), corpus.languages, corpus.is_synthetic) for corpus in corpora]

        config = self.config
        sets = {split: {name: of(one) for name, one in named.items()} for split, named in self._sets.items()}
        rules = [config.seed, config.drop_duplicates, config.drop_overlap, config.task == "preference"]
        return [of(self.corpora), sets, config.directions, rules]

    @property
    def revisions(self) -> dict[str, str]:
        """The commit of each dataset from the Hub, by the corpus's name."""
        sets = [one for named in self._sets.values() for one in named.values() if not isinstance(one, Holdout)]
        return {one.name: one.revision() for corpora in (self.corpora, *sets) for one in corpora if one.revision}

    @functools.cached_property
    def held_out(self) -> dict[str, list[TextSet]]:
        """The validation and test text."""

        def read(split: str, name: str, corpora: list[Corpus] | Holdout) -> list[TextSet]:
            if isinstance(corpora, Holdout):
                return [TextSet(name, one, self._hold_out(split, corpora, one)) for one in self.directions]
            return read_set(name, corpora, f"data.{split} ({corpora[0].name})")

        return {
            split: [one for name, corpora in named.items() for one in read(split, name, corpora)]
            for split, named in self._sets.items()
        }

    def training_pairs(self, dropped: collections.Counter[str]) -> Iterator[tuple[int, Pair]]:
        """Each pair that is kept, after the index of its corpus. Counts the others by reason."""
        seen: set[bytes] = set()
        for index, corpus in enumerate(self.corpora):
            # Another direction, or a back-translation, would show a held-out sentence from its other side.
            both_sides = len(self.directions) > 1 or corpus.is_synthetic
            excluded = self._excluded(both_sides)
            for pair in corpus:
                rejected = self._rejected(pair, corpus)
                reason = "blank" if is_blank(pair, self._has_source) or not all(map(str.strip, rejected)) else None
                if excluded and not reason:
                    reason = excluded.get(self._source(pair)) or (
                        excluded.get(as_decoded(pair[1])) if both_sides else None
                    )
                if not reason and self.config.drop_duplicates:
                    digest = self._digest("\0".join((*corpus.languages, *pair, *rejected)))
                    reason = "duplicate" if digest in seen else None
                    seen.add(digest)
                if reason:
                    dropped[reason] += 1
                else:
                    yield index, pair

    def nothing_left(self, dropped: collections.Counter[str]) -> UserError:
        if not dropped:
            return UserError(f"data.train ({self.config.train}) is empty. Name a corpus that holds pairs.")
        advice = "Check the corpus, the holdout's size, and data.max_length."
        if overlap := [split for split in SPLITS if dropped.get(OVERLAP.format(split))]:
            advice = (
                f"Give data.{overlap[0]} text that data.train lacks, or holdout:N. "
                "To score a model on its own training text, set data.drop_overlap=false."
            )
        return UserError(
            f"No pair of data.train ({self.config.train}) is left to train on. Dropped: {describe(dropped)}. {advice}"
        )

    def _excluded(self, with_targets: bool) -> dict[str, str]:
        """Why each sentence may not be trained on."""
        excluded: dict[str, str] = {}
        for split, sets in self.held_out.items():
            for name, _, examples in sets:
                is_holdout = isinstance(self._sets[split][name], Holdout)
                if is_holdout or self.config.drop_overlap:
                    sentences = [self._source(one) for one in examples]
                    sentences += [as_decoded(text) for one in examples if with_targets for text in one[1:]]
                    excluded |= dict.fromkeys(sentences, "held out" if is_holdout else OVERLAP.format(split))
        return excluded

    def _hold_out(self, split: str, size: int, languages: Languages) -> list[Record]:
        """The sources with the lowest hashes for validation and the highest for test, so neither affects the other."""
        sign = -1 if split == "valid" else 1
        heap: list[int] = []
        chosen: dict[int, Record] = {}
        for corpus in (one for one in self.corpora if one.languages == languages and not one.is_synthetic):
            for pair in progress_bar("Holding out", iter(corpus), unit=" pairs", unit_scale=True):
                rank = sign * int.from_bytes(self._digest(self._source(pair)))
                if is_blank(pair, self._has_source) or (len(heap) == size and rank < heap[0]):
                    continue
                if record := chosen.get(rank):
                    if self._has_source and pair[1] not in record[1:] and len(record) <= _MOST_REFERENCES:
                        chosen[rank] = (*record, pair[1])
                    continue
                chosen[rank] = pair
                heapq.heappush(heap, rank)
                if len(heap) > size:
                    del chosen[heapq.heappop(heap)]
        if len(chosen) < size:
            raise UserError(
                f"data.{split} has holdout:{size}, but data.train has only {len(chosen):,} different source sentences "
                f"in {languages}. Hold out fewer."
            )
        return list(chosen.values())

    def _rejected(self, pair: Pair, corpus: Corpus) -> list[str]:
        if self.config.task != "preference" or is_blank(pair, has_source=True):
            return []
        if not isinstance(pair[1], Chosen):
            raise UserError(
                f"data.task=preference needs records with a prompt or a source, `chosen` and `rejected`, but "
                f"{corpus.name} has one with no rejected output: {pair[0][:60]!r}. If it has another column of "
                "targets too, set data.target_language=chosen."
            )
        return [pair[1].rejected]

    def _source(self, pair: Sequence[str]) -> str:
        return as_decoded(pair[0] if self._has_source else pair[1])

    def _digest(self, text: str) -> bytes:
        return hashlib.blake2b(text.encode(), digest_size=8, salt=self.config.seed.to_bytes(4)).digest()

    def _open(self, names: str) -> list[Corpus]:
        config = self.config
        if config.task == "prompts":
            return open_prompts(names, self.directions[0], config.root, config.source_template)
        templates = config.source_template, config.target_template
        return open_in_directions(names, self.directions, config.root, config.download, templates)

    def _open_sets(self, split: str) -> dict[str, list[Corpus] | Holdout]:
        sets: dict[str, list[Corpus] | Holdout] = {}
        for name, corpora in named_sets(getattr(self.config, split), self.config.root).items():
            if not corpora.startswith("holdout:"):
                sets[name] = self._open(corpora)
            elif not re.fullmatch(r"holdout:0*[1-9]\d*", corpora):
                raise UserError(f"data.{split} has {corpora!r}. Give a number of sentences, as in holdout:1000.")
            elif any(isinstance(earlier, Holdout) for earlier in sets.values()):
                raise UserError(f"data.{split} has two holdouts, which would be the same sentences. Keep one.")
            else:
                sets[name] = int(corpora.removeprefix("holdout:"))
        return sets


def as_decoded(text: str) -> str:
    """Sentences that differ only in spacing or in how their accents are encoded are one to the model."""
    return " ".join(nfc(text).split())


def describe(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in dropped.items() if count) or "none"
