"""Records as JSON, and the training records as text, which a reward needs."""

import functools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from transformer.corpora.conversations import Conversation
from transformer.corpora.languages import Languages, Record
from transformer.corpora.preferences import Chosen
from transformer.data.loader import in_an_epoch

_FILE = "records.jsonl"

Prompt = tuple[Languages, Record]


def to_json(record: Record) -> list[Any]:
    source, *targets = record
    return [
        getattr(source, "messages", source),
        *([one, one.rejected] if isinstance(one, Chosen) else one for one in targets),
    ]


def from_json(saved: list[Any]) -> Any:
    source, *targets = saved
    source = source if isinstance(source, str) else Conversation(source)
    return source, *(one if isinstance(one, str) else Chosen(*one) for one in targets)


def write_records(folder: Path, records: Iterable[Record]) -> None:
    with (folder / _FILE).open("a") as file:
        file.writelines(json.dumps(to_json(record)) + "\n" for record in records)


class Prompts:
    """The records of any step, as a pure function of the seed and the step. An epoch has each its weight's times."""

    def __init__(self, folder: Path, corpora: Sequence[tuple[Languages, int, float]], count: int, seed: int) -> None:
        self._text = np.memmap(folder / _FILE, np.uint8, "r")
        blocks = range(0, len(self._text), 2**24)
        self._starts = np.concatenate([[0], *(n + 1 + np.flatnonzero(self._text[n : n + 2**24] == 10) for n in blocks)])
        self._languages, sizes, weights = zip(*corpora, strict=True)
        self._firsts, self._count, self._seed = np.cumsum([0, *sizes]), count, seed
        self._shares = list(map(in_an_epoch, sizes, weights))
        self.per_epoch = sum(self._shares)
        self._order = functools.lru_cache(1)(self._shuffled)

    def __call__(self, step: int) -> list[Prompt]:
        places = (divmod(place, self.per_epoch) for place in range((step - 1) * self._count, step * self._count))
        return [self._read(int(self._order(epoch)[place])) for epoch, place in places]

    def _shuffled(self, epoch: int) -> np.ndarray:
        rng = np.random.RandomState([self._seed, epoch])
        corpora = zip(self._firsts, np.diff(self._firsts), self._shares, strict=False)
        return rng.permutation(
            np.concatenate([first + np.resize(rng.permutation(n), share) for first, n, share in corpora])
        )

    def _read(self, index: int) -> Prompt:
        line = self._text[self._starts[index] : self._starts[index + 1]].tobytes()
        return self._languages[np.searchsorted(self._firsts, index, side="right") - 1], from_json(json.loads(line))
