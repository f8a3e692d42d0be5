"""Running text as tokens, in shards on a disk or a bucket. An end token follows each document.

A shard is a file of bare token ids, and counts as written once its summary lies beside it. So a killed `prepare` keeps
what it has finished, and the processes of a job need no lock.
"""

import collections
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Int

from transformer import storage
from transformer.console import progress_bar
from transformer.corpora.passages import Passage
from transformer.data.document_splits import DocumentSplits, Group
from transformer.data.loader import prefetch
from transformer.data.noise import Noise
from transformer.data.tokenising import token_type
from transformer.errors import RunError
from transformer.tokenizers.bpe_dropout import BpeDropout
from transformer.tokenizers.protocol import Tokenizer

SHARD_CHARACTERS = 32_000_000
_CHARACTERS_AT_ONCE = 2_000_000
_INDEX = "index.json"
_BASE = 0x9E3779B97F4A7C15  # Of a polynomial checksum, which is the same however the text is sharded.


class Share(NamedTuple):
    """This process's place among those that prepare together."""

    process: int = 0
    processes: int = 1
    wait_for_all: Callable[[], None] = lambda: None


ALONE = Share()


def encoded(passages: Sequence[Passage], tokenizer: Tokenizer) -> list[Int[np.ndarray, " _"]]:
    """As their documents would be encoded whole, without the end tokens."""

    # Many tokenizers put a space before a text. So a later passage follows a letter, which is then removed.
    def continuation(text: str, after_a: np.ndarray) -> np.ndarray:
        for letter, start in starts.items():
            ids = after_a if letter == "a" else tokenizer.encode_to_arrays([letter + text])[0]
            if len(ids) > len(start) and ids[: len(start)].tolist() == start:
                return ids[len(start) :]
        return tokenizer.encode_to_arrays([text])[0]

    starts = {letter: tokenizer.encode(letter) for letter in "a0."}
    every = tokenizer.encode_to_arrays([one.text if one.starts else f"a{one.text}" for one in passages])
    return [ids if one.starts else continuation(one.text, ids) for one, ids in zip(passages, every, strict=True)]


class ShardWriter:
    def __init__(self, folder: epath.Path, splits: DocumentSplits, tokenizer: Tokenizer) -> None:
        self._folder, self._splits, self._tokenizer = folder, splits, tokenizer

    def index(self, share: Share = ALONE) -> list[dict[str, Any]]:
        """The summary of each group, in each variant. Whatever is missing is written first."""
        jobs = list(itertools.product(range(self._splits.config.variants), self._splits.groups))
        index = self._read(_INDEX)
        if index is None and share.processes > 1:
            for number, job in enumerate(jobs):
                self._write_group(*job, _turn(number, len(jobs), share))
        share.wait_for_all()
        if index is None and (index := self._read(_INDEX)) is None:
            # If the processes share no cache, each now makes the others' shards too.
            index = [self._summary(*job) for job in jobs]
            storage.write_json(self._folder / _INDEX, index)
        return index

    def _summary(self, variant: int, group: Group) -> dict[str, Any]:
        name = f"{variant}-{group.number}"
        summary = self._read(f"{name}.json")
        shards = [self._read(f"{name}-{number}.json") for number in range(summary["shards"])] if summary else [None]
        if None in shards:
            self._write_group(variant, group, lambda _: True)
            return self._summary(variant, group)
        return summary | {"variant": variant, "corpus": group.corpus, "shards": shards}

    def _write_group(self, variant: int, group: Group, is_ours: Callable[[int], bool] | None) -> None:
        name, dropped, count = f"{variant}-{group.number}", collections.Counter[str](), 0
        if is_ours is None:
            return
        done = self._read(f"{name}.json")
        if done and all(self._read(f"{name}-{number}.json") for number in range(done["shards"]) if is_ours(number)):
            return
        passages = self._transformed(self._splits.training_passages(group, dropped), variant, dropped)
        for count, shard in enumerate(_runs(passages, SHARD_CHARACTERS), 1):
            if is_ours(count - 1) and self._read(f"{name}-{count - 1}.json") is None:
                self._write_shard(f"{name}-{count - 1}", shard)
        storage.write_json(self._folder / f"{name}.json", {"shards": count, "dropped": +dropped})

    def _write_shard(self, name: str, passages: Iterable[Passage]) -> None:
        """The tokenizer works on all cores, while this thread reads the next passages."""
        tokenizer, config = self._tokenizer, self._splits.config
        dropout = config.bpe_dropout and BpeDropout(tokenizer, config.bpe_dropout, f"{config.seed} {name}")
        content, counts, checksum = bytearray(), collections.Counter[str](), 0
        batches = map(list, _runs(passages, _CHARACTERS_AT_ONCE))
        with progress_bar(f"Tokenising shard {name}", unit=" tokens", unit_scale=True) as bar:
            for batch, ids in prefetch(lambda batch: (batch, encoded(batch, tokenizer)), batches):
                ends = (np.full(int(passage.ends), tokenizer.eos) for passage in batch)
                noised: Any = dropout([one.tolist() for one in ids]) if dropout else ids
                pieces = [*itertools.chain.from_iterable(zip(noised, ends, strict=True))]
                tokens: np.ndarray = np.concatenate(pieces, dtype=token_type(tokenizer), casting="unsafe")
                content += tokens.tobytes()
                powers = np.cumprod(np.full(len(tokens), _BASE, np.uint64))
                checksum += pow(_BASE, counts["tokens"], 2**64) * int(powers @ (tokens + np.uint64(1)))
                unknown = int((tokens == tokenizer.unknown).sum()) * (tokenizer.unknown != tokenizer.eos)
                counts.update(tokens=len(tokens), documents=sum(one.ends for one in batch), unknown=unknown)
                bar.update(len(tokens))
        storage.write_whole(self._folder / f"{name}.tokens", bytes(content))
        storage.write_json(self._folder / f"{name}.json", {"name": name, **counts, "checksum": checksum % 2**64})

    def _transformed(self, passages: Iterable[Passage], variant: int, dropped: Any) -> Iterator[Passage]:
        if not self._splits.config.transform:
            yield from passages
            return
        noise = Noise(self._splits.config, variant)
        for passage in passages:
            ((_, pair),) = noise([(0, ("", passage.text))])
            if pair or not passage.starts or not passage.ends:
                yield passage._replace(text=pair[1] if pair else "")
            else:
                dropped["by data.transform"] += 1

    def _read(self, name: str) -> Any:
        try:
            return json.loads((self._folder / name).read_bytes())
        except (FileNotFoundError, ValueError):
            return None


def _turn(job: int, jobs: int, share: Share) -> Callable[[int], bool] | None:
    """Which of a group's shards are this process's. With fewer groups than processes, several read each."""
    if jobs >= share.processes:
        return (lambda _: True) if job % share.processes == share.process else None
    readers = range(job, share.processes, jobs)
    return (lambda shard: readers[shard % len(readers)] == share.process) if share.process in readers else None


def _runs(passages: Iterable[Passage], characters: int) -> Iterator[Iterator[Passage]]:
    read = 0

    def run_of(passage: Passage) -> int:
        nonlocal read
        run, read = read // characters, read + len(passage.text) + 1
        return run

    return (run for _, run in itertools.groupby(passages, run_of))


class Tokens:
    """One corpus's shards as one sequence, which starts again after its end. Only what is asked for is read."""

    def __init__(self, folder: epath.Path, shards: Sequence[dict[str, Any]], dtype: type) -> None:
        self._folder, self._shards, self._dtype = folder, shards, np.dtype(dtype)
        self._starts = np.cumsum([0, *(shard["tokens"] for shard in shards)])
        self.size = int(self._starts[-1])

    @property
    def checksum(self) -> int:
        terms = zip(self._shards, self._starts.tolist(), strict=False)
        return sum(shard["checksum"] * pow(_BASE, start, 2**64) for shard, start in terms) % 2**64

    def read(self, starts: Int[np.ndarray, " rows"], length: int) -> Int[np.ndarray, "rows length"]:
        """All the requests are in flight at once."""
        requests, width = [], self._dtype.itemsize
        for start in starts.tolist():
            end = start + length
            while start < end:
                number = int(self._starts.searchsorted(start % self.size, "right")) - 1
                shard, first = self._shards[number], start % self.size - int(self._starts[number])
                count = min(end - start, shard["tokens"] - first)
                byte_range = slice(first * width, (first + count) * width)
                requests.append(self._store.read(f"{shard['name']}.tokens", byte_range=byte_range))
                start += count
        try:
            content = b"".join(request.result().value for request in requests)
        except ValueError as error:
            if "OUT_OF_RANGE" not in str(error):
                raise
            content = b""
        if len(content) != len(starts) * length * width:
            raise RunError(
                f"A shard in {self._folder} is missing or cut short. Delete that folder, to prepare it again."
            )
        return np.frombuffer(content, self._dtype).reshape(len(starts), length).astype(np.int32)

    @functools.cached_property
    def _store(self) -> Any:
        import tensorstore

        path = f"{self._folder}/"
        return tensorstore.KvStore.open(path if storage.is_remote(path) else {"driver": "file", "path": path}).result()
