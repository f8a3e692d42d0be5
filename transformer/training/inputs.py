"""The data that a run trains on: new, resumed or fine-tuned, on one process or many."""

from typing import Any

import jax

from transformer.config.schema import Config
from transformer.data.grow_tokenizer import grow_tokenizer
from transformer.data.prepare import PreparedData, advising_on_pairs, named_vocabulary, prepare
from transformer.data.splits import Splits
from transformer.data.train_tokenizer import train_tokenizer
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


def prepared(config: Config, tokenizer: Tokenizer | None = None) -> PreparedData:
    """With the sources as each teacher frames them."""
    with advising_on_pairs(config):
        tokenizer = tokenizer or new_tokenizer(config, Splits(config.data))
    return prepare(config, tokenizer, [one.config.data for one in teachers_of(config)])


def new_tokenizer(config: Config, splits: Splits) -> Tokenizer:
    """Of a run that has not begun. One of no steps could not train new tokens, so it gets none unasked."""
    if (given := given_tokenizer(config)) is None:
        return train_tokenizer(splits)
    for teacher in teachers_of(config):  # It may have been tuned from the same parent.
        given = teacher.tokenizer if is_grown_from(teacher.tokenizer, given) else given
    return grow_tokenizer(given, splits) if config.train.steps or config.data.add_pieces else given


def training_data(config: Config, workdir: Workdir) -> PreparedData:
    """The leader prepares first. The others take its vocabulary, and find its cache if they share it."""
    data = _checked_data(config, workdir) if processes.is_leader() else None
    if jax.process_count() > 1:
        files = processes.gather(data and {name: content.hex() for name, content in data.tokenizer.files.items()})[0]
        data = data or prepared(config, _tokenizer_of(files))
    assert data is not None
    if any(hashes != data.hashes for hashes in processes.gather(data.hashes)):
        raise UserError("The processes of this job read different data. Give them all the same files.")
    return data


def input_hashes(config: Config, workdir: Workdir, data: PreparedData) -> dict[str, str]:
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


def _checked_data(config: Config, workdir: Workdir) -> PreparedData:
    if not finished_steps(workdir):
        return prepared(config)
    saved, tokenizer = workdir.read_config(), workdir.read_tokenizer()
    if config.data.vocabulary != saved.data.vocabulary:
        resume.require_same_vocabulary(tokenizer, named_vocabulary(config.data), workdir)
    data = prepared(config, tokenizer)
    resume.require_same_data(saved, data.hashes, workdir)
    return data
