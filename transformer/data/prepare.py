"""Learns the vocabulary and makes the task's examples, once, into `data.cache`."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from transformer import storage
from transformer.config.resolving import LANGUAGE_MODEL_ADVICE
from transformer.config.schema import Config, DataConfig
from transformer.console import log
from transformer.corpora.directions import balanced_weights
from transformer.corpora.languages import Languages
from transformer.corpora.names import resolve_name
from transformer.corpora.sets import TextSet, first_set
from transformer.data.batch import RowLengths
from transformer.data.cache import cached
from transformer.data.loader import Loader, Variant
from transformer.data.noise import noise_fingerprint
from transformer.data.records import Prompts, from_json, to_json
from transformer.data.splits import Splits, describe
from transformer.data.tasks import task_fingerprint
from transformer.data.tokenising import read_examples, teachers_margin, tokenise, tokenizer_for
from transformer.data.train_tokenizer import train_tokenizer
from transformer.errors import UserError
from transformer.tokenizers.protocol import Tokenizer, framing_of
from transformer.tokenizers.sentencepiece import SentencePieceTokenizer


@dataclasses.dataclass(frozen=True)
class PreparedData:
    """The counts are the first variant's."""

    tokenizer: Tokenizer
    variants: list[Variant]
    held_out: dict[str, list[TextSet]]
    dropped: dict[str, int]
    cut: dict[str, int]
    hashes: dict[str, str]  # Of each split's content, whatever its format and place.
    folder: Path
    revisions: dict[str, str]  # Of each dataset on the Hub.
    directions: list[Languages]  # Of each corpus.

    @property
    def fields(self) -> list[str]:
        """What a researcher's task adds to each batch."""
        return [name for name in self.variants[0].examples.values if name != "weights"]

    def loader(self, config: Config, companions: Sequence[RowLengths] = ()) -> Loader:
        return Loader.of(self.variants, config, companions)

    def prompts(self, config: Config) -> Prompts:
        corpora = [(one, *corpus) for one, corpus in zip(self.directions, self.variants[0].corpora, strict=True)]
        return Prompts(self.folder, corpora, config.train.sampling.prompts, config.seed)


def prepare(
    config: Config,
    tokenizer: Tokenizer | None = None,
    teachers: Sequence[DataConfig] = (),
    splits: Splits | None = None,
) -> PreparedData:
    """A run that has a tokenizer already passes it in. Each of `teachers` says how one frames its sources."""
    with advising_on_pairs(config):
        return _prepare(config, splits or Splits(config.data), tokenizer, teachers)


@contextlib.contextmanager
def advising_on_pairs(config: Config) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        is_about_pairs = re.search(r"Found no corpus|column|--(source|target)_language", str(error))
        if config.has_prompts and config.data.task == "seq2seq" and is_about_pairs:
            raise UserError(f"{error}\n{LANGUAGE_MODEL_ADVICE}") from None
        raise


def _prepare(
    config: Config, splits: Splits, tokenizer: Tokenizer | None, teachers: Sequence[DataConfig]
) -> PreparedData:
    data = config.data
    tokenizer = (tokenizer or named_vocabulary(data) or train_tokenizer(splits)).directed(data)

    def build(folder: Path) -> None:
        variants = [tokenise(config, splits, tokenizer, teachers, variant, folder) for variant in range(data.variants)]
        storage.write_json(
            epath.Path(folder / "summary.json"), {"variants": variants, "held_out": _as_json(splits.held_out)}
        )

    own_framings = {
        n: [framing_of(one), bool(one.synthetic)]
        for n, one in enumerate(teachers)
        if teachers_margin(data, one, tokenizer)
    }
    task = [task_fingerprint(config, tokenizer), own_framings, bool(config.train.reward)]
    limits = [data.max_lengths, config.longest_example, data.truncate, data.max_length_ratio]
    noise = [*noise_fingerprint(data), data.bpe_dropout, data.variants]
    folder = cached(data.cache, "tokens", [splits.fingerprint, task, limits, noise], build)

    def read_variant(number: int, sizes: list[int]) -> Variant:
        starts = [tokenizer_for(corpus, tokenizer, data).start for corpus in splits.corpora]
        start = starts[0] if len(set(starts)) == 1 else np.repeat(np.array(starts, np.int32), sizes)
        own = read_examples(folder / str(number), tokenizer, start)
        theirs = {n: read_examples(folder / f"{number}-teacher-{n}", tokenizer, start) for n in own_framings}
        corpora = list(zip(sizes, balanced_weights(splits.corpora, sizes, data.temperature), strict=True))
        if data.task == "preference":
            return Variant(own, corpora, [read_examples(folder / f"{number}-rejected", tokenizer, start)])
        return Variant(own, corpora, [theirs.get(n, own) for n in range(len(teachers))])

    summary = json.loads((folder / "summary.json").read_bytes())
    summaries = summary["variants"]
    variants = [read_variant(number, one["sizes"]) for number, one in enumerate(summaries)]
    held_out = {
        split: [TextSet(name, Languages(*sides), list(map(from_json, examples))) for name, sides, examples in sets]
        for split, sets in summary["held_out"].items()
    }
    _report(splits, variants[0], summaries[0])
    hashes = _hashes(summaries, variants, held_out)
    dropped, cut = summaries[0]["dropped"], summaries[0]["cut"]
    directions = [corpus.languages for corpus in splits.corpora]
    return PreparedData(tokenizer, variants, held_out, dropped, cut, hashes, folder, splits.revisions, directions)


def _as_json(held_out: dict[str, list[TextSet]]) -> Any:
    return {split: [(*one[:2], list(map(to_json, one.records))) for one in sets] for split, sets in held_out.items()}


def named_vocabulary(config: DataConfig) -> SentencePieceTokenizer | None:
    """`data.vocabulary`, which like a corpus is relative to `data.root`."""
    return SentencePieceTokenizer.load(resolve_name(config.vocabulary, config.root)) if config.vocabulary else None


def _hashes(summaries: list[Any], variants: list[Variant], held_out: dict[str, list[TextSet]]) -> dict[str, str]:
    """Only a split's first set counts, since no other chooses a checkpoint."""
    train = [
        part for one, variant in zip(summaries, variants, strict=True) for part in (one["sha256"], variant.corpora)
    ]
    contents: dict[str, Any] = {"train": train}
    for split, sets in held_out.items():
        records = (record for one in first_set(sets) for record in one.records)
        contents[split] = [(record[0], to_json(record)[1]) for record in records]
    return {split: hashlib.sha256(json.dumps(content).encode()).hexdigest() for split, content in contents.items()}


def _report(splits: Splits, variant: Variant, summary: dict[str, Any]) -> None:
    config, pairs, dropped, cut = splits.config, variant.examples, summary["dropped"], summary["cut"]
    noised = f", in each of {config.variants} noised variants" if config.variants > 1 else ""
    kind = {"seq2seq": "pairs", "preference": "preferences", "prompts": "prompts"}.get(config.task, "examples")
    log.info(
        f"{len(pairs.lengths):,} training {kind}, {len(pairs.tokens):,} tokens{noised}. Dropped: {describe(dropped)}."
    )
    too_long = sum(count for reason, count in dropped.items() if reason.startswith("longer"))
    if too_long > len(pairs.lengths) / 50:
        log.warning(f"{too_long:,} pairs are dropped as too long. To keep them, raise data.max_length.")
    for column, side in enumerate(("source", "target")):
        if lost := cut.get(f"{side}_pieces"):
            share, most = lost / (lost + pairs.lengths[:, column].sum()), config.max_lengths[column]
            log.info(f"Cut {cut[f'{side}s']:,} {side}s to {most} tokens, which loses {share:.1%} of that side's text.")

    def describe_share(label: str, chosen: list[bool]) -> str:
        sizes, weights = np.array(variant.corpora).T
        return f"{label} {int(sizes[chosen].sum()):,} pairs, {(sizes * weights)[chosen].sum() / (sizes @ weights):.0%}"

    corpora = splits.corpora
    shares = {str(one): [corpus.languages == one for corpus in corpora] for one in splits.directions}
    shares = shares if len(shares) > 1 else {}
    shares |= {"synthetic": [corpus.is_synthetic for corpus in corpora]} if config.synthetic else {}
    if shares:
        log.info(f"Shares of the batches: {'; '.join(describe_share(*item) for item in shares.items())}.")
