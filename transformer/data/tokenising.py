"""Runs the task over one variant of the training text, and writes its examples as tokens."""

import collections
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from transformer.config.schema import Config, DataConfig
from transformer.console import progress_bar
from transformer.corpora.corpus import Corpus
from transformer.corpora.directions import in_no_direction
from transformer.corpora.languages import Pair
from transformer.data.batch import Example, Examples
from transformer.data.noise import Noise
from transformer.data.records import write_records
from transformer.data.splits import Splits
from transformer.data.tasks import make_task
from transformer.errors import UserError
from transformer.tokenizers.bpe_dropout import BpeDropout
from transformer.tokenizers.protocol import SYNTHETIC_TAG, Tokenizer, framing_of

_RECORDS_AT_ONCE = 20_000
_CHARACTERS_AT_ONCE = 8_000_000

Counts = collections.Counter[str]


def tokenizer_for(corpus: Corpus, tokenizer: Tokenizer, config: DataConfig) -> Tokenizer:
    directed = tokenizer.directed(config.towards(*corpus.languages))
    if corpus.is_synthetic and config.synthetic:
        directed.tags += (SYNTHETIC_TAG,)
    return directed


def teachers_margin(student: DataConfig, teacher: DataConfig, tokenizer: Tokenizer) -> int:
    """How many more tokens than its student a teacher may need for a source. It is 0 if they read it alike."""
    if framing_of(teacher) == framing_of(student) and (teacher.synthetic or not student.synthetic):
        return 0
    framings = ("".join(framing_of(teacher.towards(*languages))) for languages in teacher.every_direction)
    return max(map(len, tokenizer.encode(list(framings), "source"))) + 4  # The words next to them may split anew.


def tokenise(
    config: Config, splits: Splits, tokenizer: Tokenizer, teachers: Sequence[DataConfig], variant: int, folder: Path
) -> dict[str, Any]:
    """Returns the size of each corpus, what was dropped and cut, and a hash of the examples."""
    data, dropped, cut = config.data, Counts(), Counts()
    sizes, digest, has_loss = [0] * len(splits.corpora), hashlib.sha256(), False
    task, rng = make_task(config), np.random.default_rng([data.seed, variant, 1])
    dropout = BpeDropout(tokenizer, data.bpe_dropout, f"{data.seed} {variant}") if data.bpe_dropout else None
    if dropout and data.has_own_task:
        raise UserError(f"data.bpe_dropout would part the tokens of {data.task} from their weights. Set it to 0.")
    title = f"Tokenising variant {variant + 1} of {data.variants}" if data.variants > 1 else "Tokenising"
    records = progress_bar(title, Noise(data, variant)(splits.training_pairs(dropped)), unit=" pairs", unit_scale=True)

    for index, chunk in chunks(iter(records), dropped):
        directed = tokenizer_for(splits.corpora[index], tokenizer, data)
        examples = task(chunk, directed, rng)
        if dropout:
            examples = list(
                map(Example, dropout([one.source for one in examples]), dropout([one.target for one in examples]))
            )
        examples = truncated_if_asked(examples, config, directed, cut)
        made, *others = sides = as_sides(examples, config, directed)
        keep = within_limits(sides, config, dropped)
        digest.update(_append(folder / str(variant), made, keep, tokenizer))
        for rejected in others:
            digest.update(_append(folder / f"{variant}-rejected", rejected, keep, tokenizer))
        if config.train.reward:
            write_records(folder, itertools.compress(chunk, keep))
        sizes[index] += int(keep.sum())
        has_loss = has_loss or any(np.any(one.weights) for one in examples)
        for number, teacher in enumerate(teachers):
            if margin := teachers_margin(data, teacher, tokenizer):
                theirs = tokenizer_for(splits.corpora[index], tokenizer, teacher)
                sources = zip(theirs.framed([source for source, _ in chunk], "source"), examples, strict=True)
                reframed = [
                    Example(theirs.cut(ids, "source", len(one.source) + margin), one.target) for ids, one in sources
                ]
                _append(folder / f"{variant}-teacher-{number}", Examples.of(reframed, directed.start), keep, tokenizer)
    if not sum(sizes):
        raise splits.nothing_left(+dropped)
    if not has_loss:
        raise UserError(f"data.task={data.task} gives every token the weight 0, so nothing would be learnt.")
    _require_every_direction(splits, sizes)
    return {"sizes": sizes, "dropped": +dropped, "cut": +cut, "sha256": digest.hexdigest()}


def as_sides(examples: list[Example], config: Config, tokenizer: Tokenizer) -> list[Examples]:
    """The examples as one, or for preferences the chosen ones and then the rejected."""
    data, sides = config.data, 2 if config.data.task == "preference" else 1
    return [
        Examples.of(examples[side::sides], tokenizer.start, data.has_own_task or data.chat) for side in range(sides)
    ]


def truncated_if_asked(examples: list[Example], config: Config, tokenizer: Tokenizer, cut: Counts) -> list[Example]:
    if not config.data.truncate:
        return examples
    examples = [_truncated(one, config, tokenizer, cut) for one in examples]
    if config.data.task == "preference":  # Both targets must follow the same source.
        return [one._replace(source=min(one.source, examples[n ^ 1].source, key=len)) for n, one in enumerate(examples)]
    return examples


def _truncated(example: Example, config: Config, tokenizer: Tokenizer, cut: Counts) -> Example:
    """Within the limit of each side, and of both together. `cut` counts what is lost."""
    target = tokenizer.cut(list(example.target), "target", config.data.max_lengths[1])
    room = max(min(config.data.max_length, config.longest_example - len(target)), 2)
    source = tokenizer.cut(list(example.source), "source", room)
    for side, lost in (("source", len(example.source) - len(source)), ("target", len(example.target) - len(target))):
        cut.update({f"{side}s": lost > 0, f"{side}_pieces": lost})
    return example._replace(source=source, target=target)


def read_examples(stem: Path, tokenizer: Tokenizer, start: Any) -> Examples:
    def mapped(file: Path, dtype: type) -> np.ndarray:
        return np.asarray(np.memmap(file, dtype, "r"))

    values = {
        file.suffixes[0][1:]: mapped(file, np.float32) for file in sorted(stem.parent.glob(f"{stem.name}.*.values"))
    }
    lengths = mapped(stem.with_suffix(".lengths"), np.uint16).reshape(-1, 2)
    return Examples(mapped(stem.with_suffix(".tokens"), token_type(tokenizer)), lengths, start, values)


def _append(stem: Path, examples: Examples, keep: np.ndarray, tokenizer: Tokenizer) -> bytes:
    """Returns the tokens and the values, as they are written."""
    is_kept = np.repeat(keep, examples.lengths.sum(axis=1))
    contents = {".tokens": examples.tokens[is_kept].astype(token_type(tokenizer)).tobytes()}
    contents |= {f".{name}.values": values[is_kept].tobytes() for name, values in examples.values.items()}
    for suffix, content in (contents | {".lengths": examples.lengths[keep].astype(np.uint16).tobytes()}).items():
        with stem.with_suffix(suffix).open("ab") as file:
            file.write(content)
    return b"".join(contents.values())


def token_type(tokenizer: Tokenizer) -> type:
    return np.uint16 if tokenizer.size <= 2**16 else np.uint32


def chunks(records: Iterator[tuple[int, Pair | None]], dropped: Counts) -> Iterator[tuple[int, list[Pair]]]:
    """As many records of one corpus as are worth encoding together, and fewer if they are long."""
    for index, of_corpus in itertools.groupby(records, key=lambda item: item[0]):
        chunk, characters = [], 0
        for _, pair in of_corpus:
            if pair is None:
                dropped["by data.transform"] += 1
                continue
            chunk.append(pair)
            characters += len(pair[0]) + len(pair[1])
            if len(chunk) == _RECORDS_AT_ONCE or characters > _CHARACTERS_AT_ONCE:
                yield index, chunk
                chunk, characters = [], 0
        if chunk:
            yield index, chunk


def within_limits(sides: Sequence[Examples], config: Config, dropped: Counts) -> np.ndarray:
    lengths = np.maximum.reduce([one.lengths for one in sides])
    data, longer, shorter = config.data, lengths.max(axis=1), lengths.min(axis=1)
    faults = {
        "longer than data.max_length": longer > data.max_length,
        "longer than data.target_max_length": lengths[:, 1] > data.max_lengths[1],
        f"longer than {config.longest_example} with source and target in one row": lengths.sum(axis=1)
        > config.longest_example,
        "over data.max_length_ratio": (shorter * data.max_length_ratio > 0)
        & (longer > shorter * data.max_length_ratio),
    }
    keep = np.ones(len(lengths), bool)
    for reason, has_fault in faults.items():
        dropped[reason] += int((keep & has_fault).sum())
        keep &= ~has_fault
    return keep


def _require_every_direction(splits: Splits, sizes: list[int]) -> None:
    if len(splits.directions) == 1:
        return
    filled = [corpus for corpus, size in zip(splits.corpora, sizes, strict=True) if size]
    for corpus in splits.corpora:
        if all(corpus.name != other.name for other in filled):
            raise in_no_direction(corpus.name, splits.directions)
    for languages in splits.directions:
        if all(corpus.languages != languages for corpus in filled):
            raise UserError(f"data.train has no pairs in {languages}. Add some, or take it out of data.directions.")
