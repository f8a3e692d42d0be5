"""Tokenises running text, once, into shards in `data.cache`."""

import collections
import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from etils import epath

from transformer.config.schema import Config
from transformer.console import log
from transformer.corpora.sets import TextSet
from transformer.data.batch import RowLengths
from transformer.data.cache import entry, explaining_failure
from transformer.data.document_splits import DocumentSplits
from transformer.data.noise import noise_fingerprint
from transformer.data.shards import ALONE, ShardWriter, Share, Tokens
from transformer.data.splits import describe
from transformer.data.text_loader import TextLoader
from transformer.data.tokenising import token_type
from transformer.errors import UserError
from transformer.tokenizers.protocol import Tokenizer

HASH_PREFIX = "text:"


@dataclasses.dataclass(frozen=True)
class PreparedText:
    """As `PreparedData`."""

    tokenizer: Tokenizer
    corpora: list[tuple[Tokens, float]]  # With their weights. Each variant of a corpus is one.
    held_out: dict[str, list[TextSet]]
    dropped: dict[str, int]
    counts: dict[str, int]  # Of the first variant's documents and tokens.
    hashes: dict[str, str]
    folder: epath.Path
    revisions: dict[str, str]
    fields: Sequence[str] = ()

    def loader(self, config: Config, teachers: Sequence[RowLengths] = ()) -> TextLoader:
        return TextLoader(self.corpora, self.tokenizer, config, teachers)


def prepare_text(splits: DocumentSplits, tokenizer: Tokenizer, share: Share = ALONE) -> PreparedText:
    """The shards depend on neither the task nor the length of a row, so runs that differ in those share them."""
    data = splits.config
    tokenizer = tokenizer.directed(data)
    if data.needs_sentinels and not tokenizer.sentinels and tokenizer.own_mask is None:
        raise UserError(f"This vocabulary has no sentinels for {data.task}. A run of one step or more adds them.")
    noise = [*noise_fingerprint(data), data.bpe_dropout, data.variants]
    folder = entry(data.cache, "text", [splits.fingerprint, tokenizer.sha256, noise])
    with explaining_failure(data.cache):
        index = ShardWriter(folder, splits, tokenizer).index(share)

    shards, dropped, counts = (
        collections.defaultdict[Any, Any](list),
        collections.Counter[str](),
        collections.Counter[str](),
    )
    for group in index:
        shards[group["variant"], group["corpus"]] += group["shards"]
        if not group["variant"]:
            dropped.update(group["dropped"])
            for shard in group["shards"]:
                counts.update({key: shard[key] for key in ("documents", "tokens", "unknown")})
    corpora = [
        (Tokens(folder, own, token_type(tokenizer)), splits.corpora[corpus].weight / data.variants)
        for (_, corpus), own in shards.items()
        if own
    ]
    if not corpora:
        raise splits.nothing_left(dropped)

    log.info(f"{counts['documents']:,} training documents, {counts['tokens']:,} tokens. Dropped: {describe(dropped)}.")
    if counts["unknown"]:
        log.warning(f"{counts['unknown']:,} tokens are unknown: their characters were not in the text's sample.")
    if len(splits.corpora) > 1:
        sizes = [sum(shard["tokens"] for shard in shards[0, n]) * one.weight for n, one in enumerate(splits.corpora)]
        shares = (f"{one.name} {size / sum(sizes):.0%}" for one, size in zip(splits.corpora, sizes, strict=True))
        log.info(f"Shares of the batches: {'; '.join(shares)}.")
    hashes = {"train": HASH_PREFIX + _sha256([(tokens.size, tokens.checksum, weight) for tokens, weight in corpora])}
    hashes |= {split: _sha256(sets[0].records) for split, sets in splits.held_out.items()}
    return PreparedText(tokenizer, corpora, splits.held_out, dropped, counts, hashes, folder, splits.revisions)


def _sha256(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
