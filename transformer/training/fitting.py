"""Fits a new run's unset limits to its training text, so that the defaults lose none of it."""

import copy
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from transformer.config.loading import override
from transformer.config.resolving import USUAL_MAX_LENGTH
from transformer.config.schema import Config
from transformer.console import log
from transformer.corpora.languages import is_language
from transformer.data.measuring import example_lengths, source_shares
from transformer.data.prepare import advising_on_pairs
from transformer.data.splits import Splits
from transformer.data.train_tokenizer import AnySplits
from transformer.errors import UserError
from transformer.runs.checkpoints import finished_steps
from transformer.runs.run_config import given_tokenizer, keeps_parents_length, settle
from transformer.runs.workdir import Workdir
from transformer.sharding import processes
from transformer.tokenizers.protocol import Tokenizer, framing_of
from transformer.training.inputs import new_tokenizer, open_splits
from transformer.training.programs import flops_of_a_step

_KEPT_SHARE = 0.99
_SINGLE_SENTENCES = 0.75  # A model that has seen this share of them, or more, tends to stop after one.
_MOST = 16384
_LEAST_ROWS = 8  # With fewer, rounding a batch down to whole rows would lose much of it.


def fitted(asked: ConfigDict, workdir: Workdir | None = None, trust_code: bool = False) -> Config:
    """As `settle`, but it reads the data. A run that has begun keeps what it was fitted to then."""
    config = settle(asked, workdir, trust_code)
    if workdir and finished_steps(workdir):
        return config
    with advising_on_pairs(config):
        values, vocab_size = processes.gather(_measured(asked, config) if processes.is_leader() else ({}, 0))[0]
    override(asked := copy.deepcopy(asked), values)
    if config.train.flops:
        asked.train.steps = _steps_in_the_budget(settle(asked, workdir, trust_code), vocab_size)
    return settle(asked, workdir, trust_code)


def _steps_in_the_budget(config: Config, vocab_size: int) -> int:
    of_a_step = flops_of_a_step(config, vocab_size)
    if not (steps := round(config.train.flops / of_a_step)):
        raise UserError(f"train.flops is {config.train.flops:.3g}, but one step takes {of_a_step:.3g}. Raise it.")
    return steps


def _measured(asked: ConfigDict, config: Config) -> tuple[dict[str, Any], int]:
    """The values of the unset keys, and the vocabulary's size."""
    tokenizer = new_tokenizer(config, splits := open_splits(config.data)).directed(config.data)
    return _values(asked, config, splits, tokenizer), tokenizer.size


def _values(asked: ConfigDict, config: Config, splits: AnySplits, tokenizer: Tokenizer) -> dict[str, Any]:
    data, given = config.data, given_tokenizer(config)
    values: dict[str, Any] = {"data.new_tokens": tokenizer.size - given.size if given else 0}
    if given and tokenizer.size > given.size:
        log.info(_describe_growth(given, tokenizer))
    if not isinstance(splits, Splits) or (config.train.init_from and not config.train.steps):
        return values

    fits_length = asked.get("data.max_length") is None and not keeps_parents_length(config)
    limits = [key for key in ("max_extra_length", "max_tokens", "min_tokens") if asked.decode.get(key) is None]
    fits_rows = asked.get("data.row_ratio", 1) is None and _can_fit_rows(asked, config)
    if fits_length or fits_rows or (limits and config.translates):
        lengths = example_lengths(config, splits, tokenizer)
        if fits_length:
            values["data.max_length"] = _max_length(lengths, config, asked.get("data.row_length") or _MOST)
        most = values.get("data.max_length", data.max_length)
        kept = np.minimum(lengths, most) if data.truncate else lengths[lengths.max(axis=1) <= most]
        if fits_rows and len(kept):
            values["data.row_ratio"] = _row_ratio(kept, most, config)
        if config.translates and len(kept):
            values |= {f"decode.{key}": value for key, value in _output_limits(kept, config).items() if key in limits}
    if asked.get("decode.split_sentences") is None:
        is_translation = _is_translation(asked, config)
        values["decode.split_sentences"] = is_translation and source_shares(splits)["single"] >= _SINGLE_SENTENCES
    if asked.get("decode.keep_whitespace") is None and config.translates:
        values["decode.keep_whitespace"] = config.decode.keep_whitespace or source_shares(splits)["spaced"] > 0.5
    return values


def _is_translation(asked: ConfigDict, config: Config) -> bool:
    """An import is called en-de unless it is told otherwise, so inherited languages count only if the parent split."""
    data, framing = config.data, "".join(framing_of(config.data)).lower()
    is_named = any(asked.get(f"data.{side}_language") for side in ("source", "target")) or "translat" in framing
    has_languages = is_language(data.source_language) and is_language(data.target_language)
    has_another_task = data.truncate or data.target_max_length or (framing and "translat" not in framing)
    return has_languages and (is_named or config.decode.split_sentences) and not has_another_task


def _max_length(lengths: np.ndarray, config: Config, row_length: int) -> int:
    """All the examples, unless a few are far longer than the rest."""
    longer = lengths.max(axis=1)
    usual = int(np.quantile(longer, _KEPT_SHARE, method="higher"))
    needed = max(int(longer[longer <= 1.25 * usual].max()), USUAL_MAX_LENGTH, config.data.target_max_length)
    if config.train.reward:  # A sample must fit too.
        needed = max(
            needed,
            config.decode.max_tokens or (usual + config.decode.max_extra_length) * (config.data.task == "prompts"),
        )
    microbatches = 1 if config.train.reward else config.train.microbatches
    in_a_microbatch = config.train.batch_tokens // microbatches // (1 + config.has_prompts)
    return min(needed + -needed % 16, config.model.max_positions or _MOST, row_length, in_a_microbatch, _MOST)


def _can_fit_rows(asked: ConfigDict, config: Config) -> bool:
    """Samples and rejected outputs have other lengths than the targets, and a teacher's rows follow the student's."""
    data, train = config.data, config.train
    is_plain = data.task == "seq2seq" and not (train.reward or train.teacher or data.target_max_length)
    return is_plain and config.model.has_encoder and asked.get("data.row_length") is None and config.mesh.sequence == 1


def _row_ratio(lengths: np.ndarray, most: int, config: Config) -> float:
    """The longer side's rows grow, up to twice `most`, so that both sides fill."""
    (sources, targets), train = lengths.sum(axis=0).tolist(), config.train
    unit = 8 if most % 128 else 128 if most < 2048 else most  # What the fused attention kernels need.
    room = min(train.batch_tokens // max(train.microbatches, _LEAST_ROWS), 2 * most, _MOST)
    wanted = round(most * max(sources, targets) / max(min(sources, targets), 1) / unit) * unit
    longer = max(min(wanted, room - room % unit), most)
    return longer / most if targets > sources else most / longer


def _output_limits(lengths: np.ndarray, config: Config) -> dict[str, int]:
    """Those of the parent or the paper, widened until every training target could be written."""
    decode, (sources, targets) = config.decode, lengths.T
    return {
        "max_extra_length": max(decode.max_extra_length, int((targets - sources).max())),
        "max_tokens": decode.max_tokens and max(decode.max_tokens, int(targets.max())),
        "min_tokens": min(decode.min_tokens, int(targets.min()) - 1),
    }


def _describe_growth(old: Tokenizer, new: Tokenizer) -> str:
    pieces = new.pieces(range(old.size, new.size))
    shown = " ".join(piece if piece.isprintable() else ascii(piece) for piece in pieces[:40])
    more = f" and {len(pieces) - 40:,} more" if len(pieces) > 40 else ""
    return f"The vocabulary grows from {old.size:,} to {new.size:,} tokens, by {shown}{more}."
