"""The data that a run trains on: new, resumed or fine-tuned, on one process or many."""

from typing import Any

import jax

from transformer.config.schema import Config, DataConfig
from transformer.data.document_splits import DocumentSplits
from transformer.data.grow_tokenizer import grow_tokenizer
from transformer.data.prepare import PreparedData, advising_on_pairs, named_vocabulary, prepare
from transformer.data.prepare_text import PreparedText, prepare_text
from transformer.data.shards import ALONE, Share
from transformer.data.splits import Splits
from transformer.data.train_tokenizer import AnySplits, train_tokenizer
from transformer.errors import UserError
from transformer.runs import resume
from transformer.runs.checkpoints import finished_steps
from transformer.runs.new_rows import is_grown_from
from transformer.runs.run_config import given_tokenizer
from transformer.runs.teachers import teachers_of
from transformer.runs.workdir import Workdir
from transformer.sharding import processes
from transformer.tokenizers.huggingface import HuggingFaceTokenizer
from transformer.tokenizers.protocol import Tokenizer
from transformer.tokenizers.sentencepiece import FILE, SentencePieceTokenizer

Prepared = PreparedData | PreparedText


def open_splits(config: DataConfig) -> AnySplits:
    return DocumentSplits(config) if config.is_running_text else Splits(config)


def prepared(config: Config, tokenizer: Tokenizer | None = None, share: Share = ALONE) -> Prepared:
    """With the sources as each teacher frames them."""
    with advising_on_pairs(config):
        splits = open_splits(config.data)
        tokenizer = tokenizer or new_tokenizer(config, splits)
    if isinstance(splits, DocumentSplits):
        return prepare_text(splits, tokenizer, share)
    return prepare(config, tokenizer, [one.config.data for one in teachers_of(config)], splits)


def new_tokenizer(config: Config, splits: AnySplits) -> Tokenizer:
    """Of a run that has not begun. One of no steps could not train new tokens, so it gets none unasked."""
    if (given := given_tokenizer(config)) is None:
        return train_tokenizer(splits)
    for teacher in teachers_of(config):  # It may have been tuned from the same parent.
        given = teacher.tokenizer if is_grown_from(teacher.tokenizer, given) else given
    return grow_tokenizer(given, splits) if config.train.steps or config.data.add_pieces else given


def training_data(config: Config, workdir: Workdir | None = None) -> Prepared:
    """The leader settles the vocabulary. It prepares pairs first, and all share the work on running text."""
    begun = workdir if workdir and finished_steps(workdir) else None
    tokenizer = _kept_tokenizer(config, begun) if begun else None
    if jax.process_count() == 1:
        data = prepared(config, tokenizer)
    else:
        first = prepared(config, tokenizer) if processes.is_leader() and not config.data.is_running_text else None
        if processes.is_leader():
            tokenizer = first.tokenizer if first else tokenizer or new_tokenizer(config, open_splits(config.data))
        files = tokenizer.files if tokenizer and processes.is_leader() else {}
        tokenizer = _tokenizer_of(processes.gather({name: content.hex() for name, content in files.items()})[0])
        share = Share(jax.process_index(), jax.process_count(), processes.wait_for_all)
        data = first or prepared(config, tokenizer, share)
    if any(hashes != data.hashes for hashes in processes.gather(data.hashes)):
        raise UserError("The processes of this job read different data. Give them all the same files.")
    if begun:
        resume.require_same_data(begun.read_config(), data.hashes, begun)
    return data


def input_hashes(config: Config, workdir: Workdir, data: Prepared) -> dict[str, str]:
    """Of all that the run learns from: its text and its teachers, which must suit it and stay the same."""
    teachers = teachers_of(config)
    for teacher in teachers:
        teacher.require_tokenizer(data.tokenizer)
    hashes = data.hashes | ({"teacher": ", ".join(one.fingerprint() for one in teachers)} if teachers else {})
    if finished_steps(workdir):
        resume.require_same_teachers(workdir.read_config(), hashes.get("teacher"), workdir)
    return hashes


def _tokenizer_of(in_hex: Any) -> Tokenizer:
    files = {name: bytes.fromhex(content) for name, content in in_hex.items()}
    return SentencePieceTokenizer(files[FILE]) if FILE in files else HuggingFaceTokenizer(files)


def _kept_tokenizer(config: Config, workdir: Workdir) -> Tokenizer:
    tokenizer = workdir.read_tokenizer()
    if config.data.vocabulary != workdir.read_config().data.vocabulary:
        resume.require_same_vocabulary(tokenizer, named_vocabulary(config.data), workdir)
    return tokenizer
