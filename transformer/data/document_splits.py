"""Which running text is trained on, and which is held out. No step here reads more than a part of a large corpus."""

import collections
import functools
import hashlib
import heapq
import itertools
import json
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from transformer.config.schema import DataConfig
from transformer.corpora.documents import Documents, Format, Part, open_documents, text_set
from transformer.corpora.languages import Languages, Pair
from transformer.corpora.names import named_sets
from transformer.corpora.passages import Passage, passages, whole_documents
from transformer.corpora.sets import TextSet
from transformer.data.cache import cached
from transformer.data.overlap import Overlap
from transformer.data.splits import SPLITS, as_decoded, describe
from transformer.errors import UserError

Counts = collections.Counter[str]

GROUP_BYTES = 32_000_000
_SAMPLED_GROUPS, _SAMPLED_CHARACTERS = 4, 64_000_000  # Of each corpus, and of each of those groups.
_A_SENTENCE = 20  # Characters, for data.vocabulary_sample.
_A_DOCUMENT = 200  # Characters, for a holdout from text that has few documents.
_MOST_HELD_OUT = 100_000_000  # Characters.


class Group(NamedTuple):
    """Files of one corpus that are worth reading in one go."""

    number: int
    corpus: int
    parts: list[Part]

    def passages(self) -> Iterator[Passage]:
        return (passage for part in self.parts for passage in passages(part.stream()))


def format_of(config: DataConfig) -> Format:
    return Format(*(getattr(config, key) for key in Format._fields))


class DocumentSplits:
    """As `Splits`, for a task of running text."""

    def __init__(self, config: DataConfig) -> None:
        self.config, self.directions = config, [Languages("", config.target_language)]
        self.corpora = self._open(config.train)
        self.groups = _grouped(self.corpora)
        self._sets = {split: self._open_sets(split) for split in SPLITS if getattr(config, split)}

    @functools.cached_property
    def fingerprint(self) -> object:
        def of(corpora: list[Documents] | str) -> object:
            return corpora if isinstance(corpora, str) else [one.fingerprint() for one in corpora]

        config = self.config
        sets = {split: {name: of(one) for name, one in named.items()} for split, named in self._sets.items()}
        return [of(self.corpora), len(self.groups), sets, config.seed, config.drop_duplicates, config.drop_overlap]

    @property
    def revisions(self) -> dict[str, str]:
        sets = [one for named in self._sets.values() for one in named.values() if not isinstance(one, str)]
        return {one.name: one.revision() for corpora in (self.corpora, *sets) for one in corpora if one.revision}

    @functools.cached_property
    def held_out(self) -> dict[str, list[TextSet]]:
        def text(split: str, name: str) -> TextSet:
            return TextSet(name, self.directions[0], [("", one) for one in self._chosen["sets"][split][name]])

        return {split: [text(split, name) for name in named] for split, named in self._sets.items()}

    def training_passages(self, group: Group, dropped: Counts) -> Iterator[Passage]:
        """Counts the documents that are left out. Duplicates are found within the group."""
        excluded, seen, is_open = self._excluded, set[bytes](), False
        for passage in _before(group.passages(), self._chosen["kept"].get(str(group.number))):
            reason = excluded.reason(passage.text)
            if self.config.drop_duplicates and not reason:
                reason = "duplicate" if (digest := self._digest(passage.text)) in seen else None
                seen.add(digest)
            if not reason:
                yield passage._replace(starts=not is_open)
                is_open = not passage.ends
                continue
            dropped[reason] += passage.starts
            if is_open:
                yield Passage("", False, True)
                is_open = False

    def training_pairs(self, dropped: Counts) -> Iterator[tuple[int, Pair]]:
        """A sample to make a vocabulary for. It ends with any character that was read and is not in it."""
        sample: list[tuple[float, int, str]] = []
        room, rng, characters = _A_SENTENCE * self.config.vocabulary_sample, random.Random(self.config.seed), set[str]()
        for group in self._sampled_groups:
            for passage in _before(self.training_passages(group, dropped), _SAMPLED_CHARACTERS):
                characters.update(passage.text)
                heapq.heappush(
                    sample, (rng.random() ** (1 / self.corpora[group.corpus].weight), group.corpus, passage.text)
                )
                room -= len(passage.text)
                while room < 0 and len(sample) > 1:
                    room += len(heapq.heappop(sample)[2])
        for _, corpus, text in sorted(sample, key=lambda item: item[1]):
            characters.difference_update(text)
            yield corpus, ("", text)
        if characters:
            yield 0, ("", " ".join(sorted(characters)))

    def nothing_left(self, dropped: Counts) -> UserError:
        if not +dropped:
            return UserError(f"data.train ({self.config.train}) is empty. Name a corpus that holds text.")
        return UserError(
            f"No text of data.train ({self.config.train}) is left to train on. Dropped: {describe(dropped)}. "
            "Give data.valid and data.test text that data.train lacks, or a share of it such as holdout:10%."
        )

    @functools.cached_property
    def _chosen(self) -> dict[str, Any]:
        """The held-out documents, and how many characters a group keeps if its end is held out."""

        def choose(folder: Path) -> None:
            kept, sets, taken = dict[int, int](), collections.defaultdict[str, Any](dict), Overlap()
            # A holdout avoids every set before it, and the test set has the very end.
            for split, name, one in sorted(self._every_set, key=lambda it: (isinstance(it[2], str), it[0] != "test")):
                if isinstance(one, str):
                    sets[split][name] = self._hold_out(split, one, kept, taken)
                else:
                    sets[split][name] = [text for _, text, *_ in text_set(name, one, format_of(self.config)).records]
                taken.add(sets[split][name], split)
            (folder / "chosen.json").write_text(json.dumps({"sets": sets, "kept": kept}))

        return json.loads(
            (cached(self.config.cache, "held-out", self.fingerprint, choose) / "chosen.json").read_bytes()
        )

    @functools.cached_property
    def _excluded(self) -> Overlap:
        excluded = Overlap()
        for split, name, one in self._every_set:
            if isinstance(one, str) or self.config.drop_overlap:
                excluded.add(
                    self._chosen["sets"][split][name], "held out" if isinstance(one, str) else f"in data.{split}"
                )
        return excluded

    @property
    def _every_set(self) -> list[tuple[str, str, list[Documents] | str]]:
        return [(split, name, one) for split, named in self._sets.items() for name, one in named.items()]

    @property
    def _sampled_groups(self) -> list[Group]:
        """Evenly spaced in each corpus."""
        each = (list(groups) for _, groups in itertools.groupby(self.groups, lambda group: group.corpus))
        return [group for groups in each for group in groups[:: -(-len(groups) // _SAMPLED_GROUPS)]]

    def _hold_out(self, split: str, size: str, kept: dict[int, int], taken: Overlap) -> list[str]:
        """A share, from the end of each corpus. Or so many documents, by their hashes, as `Splits` picks sentences."""
        if not size.endswith("%"):
            sign, count = -1 if split == "valid" else 1, int(size)
            before_the_end = (_before(one.passages(), kept.get(one.number)) for one in self._sampled_groups)
            read = (_before(_without(one, taken), _SAMPLED_CHARACTERS) for one in before_the_end)
            chosen, heap, seen = dict[int, str](), list[int](), 0
            for text in (text for one in read for text in whole_documents(one) if text):
                if (rank := sign * int.from_bytes(self._digest(text))) not in chosen:
                    chosen[rank], seen = text, seen + 1
                    heapq.heappush(heap, rank)
                    if len(heap) > count:
                        del chosen[heapq.heappop(heap)]
            if seen >= max(2 * count, 10):
                best = set(heapq.nlargest(seen // 10, heap))
                return [text for rank, text in chosen.items() if rank in best]
        texts = []
        for _, of_corpus in itertools.groupby(self.groups, lambda group: group.corpus):
            groups = list(of_corpus)
            if size.endswith("%"):
                _require_small(sum(part.size for group in groups for part in group.parts) * float(size[:-1]) / 100)
                wanted = round(sum(map(_characters, groups)) * float(size[:-1]) / 100)
            else:
                whole = (passage for group in groups for passage in group.passages())
                wanted = sum(len(one.text) for one in _before(whole, 10 * _A_DOCUMENT * int(size))) // 10
            texts += _end_of(groups, wanted, kept, taken)
        if not texts:
            raise UserError(f"data.train has too little text for holdout:{size} in data.{split}.")
        return texts

    def _digest(self, text: str) -> bytes:
        return hashlib.blake2b(as_decoded(text).encode(), digest_size=8, salt=self.config.seed.to_bytes(4)).digest()

    def _open(self, names: str) -> list[Documents]:
        return open_documents(names, format_of(self.config), self.config.root, self.config.download)

    def _open_sets(self, split: str) -> dict[str, list[Documents] | str]:
        sets: dict[str, list[Documents] | str] = {}
        for name, corpora in named_sets(getattr(self.config, split), self.config.root).items():
            size = corpora.removeprefix("holdout:")
            if size == corpora:
                sets[name] = self._open(corpora)
            elif not re.fullmatch(r"\d+|\d?\d(\.\d+)?%", size) or not float(size.rstrip("%")):
                raise UserError(
                    f"data.{split} has {corpora!r}. Give documents or a share: holdout:1000 or holdout:10%."
                )
            elif any(isinstance(earlier, str) for earlier in sets.values()):
                raise UserError(f"data.{split} has two holdouts. Keep one.")
            else:
                sets[name] = size
        return sets


def _grouped(corpora: list[Documents]) -> list[Group]:
    groups: list[Group] = []
    for index, corpus in enumerate(corpora):
        size = GROUP_BYTES
        for part in corpus.parts:
            if size >= GROUP_BYTES:
                groups.append(Group(len(groups), index, []))
                size = 0
            groups[-1].parts.append(part)
            size += part.size
    return groups


def _characters(group: Group) -> int:
    return sum(len(passage.text) for passage in group.passages())


def _before(parts: Iterable[Passage], end: int | None) -> Iterator[Passage]:
    """The first `end` characters, which end their document."""
    for passage in parts:
        if end is not None and (end := end - len(passage.text)) <= 0:
            if text := passage.text[: len(passage.text) + end]:
                yield Passage(text, passage.starts, True)
            return
        yield passage


def _without(parts: Iterable[Passage], taken: Overlap) -> Iterator[Passage]:
    return (one._replace(text="") if taken.reason(one.text) else one for one in parts)


def _end_of(groups: list[Group], characters: int, kept: dict[int, int], taken: Overlap) -> list[str]:
    """The last characters that `kept` and `taken` have left to these groups. `kept` is updated."""
    _require_small(characters)
    texts: list[str] = []
    for group in reversed(groups):
        if characters <= 0:
            break
        last, size, place = collections.deque[tuple[int, Passage]](), 0, 0
        for passage in _before(group.passages(), kept.get(group.number)):
            last.append((place, *_without([passage], taken)))  # type: ignore[arg-type]
            size, place = size + len(last[-1][1].text), place + len(passage.text)
            while size - len(last[0][1].text) >= characters:
                size -= len(last.popleft()[1].text)
        if last:
            (place, first), skipped = last.popleft(), max(size - characters, 0)
            kept[group.number], characters = place + skipped, characters - size
            end = [first._replace(text=first.text[skipped:]), *(passage for _, passage in last)]
            texts[:0] = filter(str.strip, whole_documents(end))
    return texts


def _require_small(characters: float) -> None:
    if characters > _MOST_HELD_OUT:
        raise UserError(
            f"The holdout would have over {_MOST_HELD_OUT:,} characters. Hold out N documents, as holdout:N."
        )
