"""The keys that are left unset take their values from the training text."""

import json
import shutil

import jax
import numpy as np
import pytest

import transformer
from tests.support.commands import call, refusal
from tests.support.configs import tiny_config
from tests.support.models import weights_of
from transformer.runs.workdir import Workdir
from transformer.training.fitting import fitted

UNSET = {"data__max_length": None, "decode__max_extra_length": None, "train__batch_tokens": 1024}


def fitted_to(folder, pairs, **overrides):
    lines = (json.dumps({"source": source, "target": target}) + "\n" for source, target in pairs)
    (folder / "a.jsonl").write_text("".join(lines))
    return fitted(tiny_config(data__train=folder / "a.jsonl", data__vocabulary_type="char", **UNSET | overrides))


@pytest.mark.parametrize(
    ("lengths", "most"), [([5] * 10, 64), ([5] * 90 + [99] * 10, 112), ([99] * 200 + [120, 900], 128)]
)
def test_max_length_keeps_all_but_a_few_that_are_far_longer(lengths, most, tmp_path):
    assert fitted_to(tmp_path, [("a" * n, "b") for n in lengths]).data.max_length == most


def test_max_length_stays_within_the_model_and_as_it_is_given(tmp_path):
    pairs = [("a" * 99, "b"), ("a", "b")]
    assert fitted_to(tmp_path, pairs, model__max_positions=80).data.max_length == 80
    assert fitted_to(tmp_path, pairs, train__batch_tokens=96).data.max_length == 96
    assert fitted_to(tmp_path, pairs, data__max_length=40).data.max_length == 40


@pytest.mark.parametrize(
    ("source", "target", "overrides", "rows"),
    [
        (23, 15, {}, (96, 64)),
        (7, 63, {}, (64, 128)),
        (23, 15, {"train__batch_tokens": 128}, (64, 64)),
        (15, 15, {}, (64, 64)),
        (23, 15, {"train__batch_tokens": 640}, (80, 64)),
        (23, 15, {"data__row_length": 64}, (64, 64)),
    ],
)
def test_the_longer_side_gets_longer_rows(source, target, overrides, rows, tmp_path):
    config = fitted_to(tmp_path, [("a" * (source - 1), "b" * (target - 1))], data__row_ratio=None, **overrides)
    assert config.row_lengths == rows
    assert config.rows * max(rows) <= config.train.batch_tokens


def test_an_output_may_be_as_long_as_training_showed(tmp_path):
    assert fitted_to(tmp_path, [("abc", "b" * 93)] * 5).decode.max_extra_length == 90
    assert fitted_to(tmp_path, [("abc", "b")] * 5).decode.max_extra_length == 50


@pytest.mark.parametrize(
    ("source", "overrides", "expected"),
    [
        ("A dog runs.", {}, (True, False)),
        ("A dog runs. A cat sleeps.", {}, (False, False)),
        ("A dog runs.", {"data__source_language": "source"}, (False, False)),
        ("A dog runs.", {"data__source_prefix": "summarize: "}, (False, False)),
        ("if dog:\n\trun()", {"decode__split_sentences": False}, (False, True)),
    ],
)
def test_sources_are_split_and_tidied_only_if_training_had_them_so(source, overrides, expected, tmp_path):
    decode = fitted_to(tmp_path, [(source, "b")] * 5, **overrides).decode
    assert (decode.split_sentences, decode.keep_whitespace) == expected


@pytest.mark.parametrize("flag", ["vocab_size=5000", "vocabulary_type=char", "vocabulary={other}/vocabulary.model"])
def test_another_vocabulary_than_the_parents_is_refused_by_prepare(flag, trained, language_model):
    flags = ["--config=finetune", f"--config.train.init_from={trained}", "--config.data.train=toy:train"]
    assert "data.add_pieces=N" in refusal("prepare", *flags, f"--config.data.{flag.format(other=language_model)}")


@pytest.mark.slow
def test_under_lora_only_the_new_rows_of_the_table_are_trained(trained, translator, tmp_path):
    (tmp_path / "a.tsv").write_text("The dog.\tÀàrẹ ló lè yóhùn padà.\n" * 20)
    flags = [
        f"train.init_from={trained}",
        f"data.train={tmp_path}/a.tsv",
        "data.valid=",
        "train.patience=0",
        "data.add_pieces=12",
    ]
    flags += [
        "model.lora_rank=2",
        "train.batch_tokens=128",
        "optimizer.weight_decay=0.1",
        "optimizer.schedule=constant",
    ]
    command = ["train", "--config=finetune", f"--workdir={tmp_path}/run", *(f"--config.{flag}" for flag in flags)]
    assert (
        "grows from 600 to 612 tokens"
        in call(*command, "--config.train.steps=2", "--config.train.checkpoint_every=1").err
    )
    before, after = (
        jax.device_get(weights_of(transformer.load(tmp_path / "run", checkpoint=step))["embedding.table"])
        for step in (1, 2)
    )
    np.testing.assert_array_equal(after[:600], weights_of(translator)["embedding.table"])
    assert (before[600:] != after[600:]).any(axis=1).all()
    assert call(*command, "--config.train.steps=2").status == 0
    assert Workdir(tmp_path / "run").read_config().data.new_tokens == 12


def test_a_child_takes_its_parents_real_vocabulary_and_does_not_split_unless_it_translates(trained, tmp_path):
    parent = Workdir(shutil.copytree(trained, tmp_path / "parent"))
    saved = json.loads(parent.config_file.read_text())
    saved["data"] |= {"vocab_size": 37000, "new_tokens": 5}  # As a grown vocabulary of characters has them.
    saved["decode"]["split_sentences"] = False
    parent.config_file.write_text(json.dumps(saved))
    settings = {"train.init_from": str(parent), "data.train": "toy:test", "data.valid": "holdout:5"}
    child = fitted(transformer.load_config("finetune", settings))
    assert (child.data.vocab_size, child.data.new_tokens, child.decode.split_sentences) == (600, 0, False)
    assert fitted(transformer.load_config("finetune", settings | {"data.target_language": "de"})).decode.split_sentences
