"""What is added to a vocabulary, and how new subwords are found by continuing byte-pair encoding."""

import collections
import functools
import heapq
import itertools
import os
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

Merge = tuple[str, str]
BYTE = re.compile("<0x[0-9A-F]{2}>")
_UNKNOWN_PENALTY = 10  # What SentencePiece's unigram model takes off the lowest score for an unknown character.


class Growth(NamedTuple):
    """The new tokens follow the old ones, whose ids do not change."""

    characters: Sequence[str] = ()
    merges: Sequence[Merge] = ()
    keeps_spaces: bool = False  # Before punctuation, where a published tokenizer's decoding deletes them.
    languages: Sequence[str] = ()
    sentinels: Sequence[str] = ()

    @property
    def pieces(self) -> list[str]:
        return [*self.characters, *map("".join, self.merges)]

    def unigram_scores(self, old: Mapping[str, float]) -> dict[str, float]:
        """A character scores as it did while unknown, so it splits no text anew. A subword just beats its two parts."""
        lowest, new = min(old.values()) - _UNKNOWN_PENALTY, dict[str, float]()
        new |= dict.fromkeys(self.characters, lowest)
        for merge in self.merges:
            new["".join(merge)] = sum(old.get(part, new.get(part, lowest)) for part in merge) + 0.5
        return {piece: score for piece, score in new.items() if piece not in old}


def learn_merges(words: Mapping[tuple[str, ...], int], count: int, known: Container[str]) -> list[Merge]:
    """Up to `count` times, joins the two neighbouring pieces that occur most often, if that is twice or more."""
    spellings, weights = list(words), list(words.values())
    counts, places = collections.Counter[Merge](), collections.defaultdict[Merge, set[int]](set)

    def tally(index: int, sign: int) -> list[Merge]:
        pairs = [pair for pair in itertools.pairwise(spellings[index]) if not any(map(BYTE.fullmatch, pair))]
        for pair in pairs:
            counts[pair] += sign * weights[index]
            places[pair].add(index)
        return pairs

    for index in range(len(spellings)):
        tally(index, +1)
    heap = sorted((-times, pair) for pair, times in counts.items())
    merges: dict[str, Merge] = {}
    while heap and len(merges) < count:
        minus_times, pair = heapq.heappop(heap)
        if -minus_times != counts[pair] or counts[pair] < 2 or "".join(pair) in known or "".join(pair) in merges:
            continue
        merges["".join(pair)], changed = pair, set()
        for index in sorted(places[pair]):
            changed.update(tally(index, -1))
            spellings[index] = tuple(_merged(spellings[index], pair))
            changed.update(tally(index, +1))
        for other in changed:
            heapq.heappush(heap, (-counts[other], other))
    return list(merges.values())


def _merged(pieces: tuple[str, ...], pair: Merge) -> Iterator[str]:
    place = 0
    while place < len(pieces):
        size = 2 if pieces[place : place + 2] == pair else 1
        yield "".join(pieces[place : place + size])
        place += size


def read_model(serialised: bytes = b"") -> Any:
    """A SentencePiece model, to be read or edited."""
    return _schema().FromString(serialised)


@functools.cache
def _schema() -> Any:
    """Its module refuses any older protobuf than wrote it, such as Colab's, though it only declares a schema."""
    with mock.patch.dict(os.environ, TEMPORARILY_DISABLE_PROTOBUF_VERSION_CHECK="true"):
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    return ModelProto


def grown_model(serialised: bytes, growth: Growth, reserved: Sequence[str] = ()) -> bytes:
    """Of SentencePiece. No text becomes one of the `reserved` tokens."""
    model = read_model(serialised)
    old = {one.piece: one.score for one in model.pieces}
    scores = growth.unigram_scores(old)
    if model.trainer_spec.model_type == model.trainer_spec.BPE:  # Its scores rank the merges.
        lowest = min(old.values())
        scores = {piece: lowest - rank for rank, piece in enumerate(scores, 1)}
    for piece, score in scores.items():
        model.pieces.add(piece=piece, score=score)
    for piece in reserved:
        model.pieces.add(piece=piece, type="CONTROL")
    return model.SerializeToString()
