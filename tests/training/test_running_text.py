"""Pre-training, from the text to a fine-tuned child."""

import json
import math
import shutil
import signal

import jax
import numpy as np
import pytest

import transformer
from tests.support.commands import call, ended, job, losses, metrics, refusal, spawn, started, wait_until
from tests.support.configs import tiny_flags
from tests.support.texts import asked_text_config, prose, text_settings

TEXTS = [prose(200, seed) for seed in range(12)]
RUN = {"data__valid": "holdout:3", "train__steps": 40, "train__checkpoint_every": 20, "train__log_every": 20}
RUN |= {"optimizer__learning_rate": 0.02, "train__label_smoothing": 0}
SPAN = {"data__task": "span_corruption", "model__num_encoder_layers": 1}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    folder = tmp_path_factory.mktemp("causal")
    transformer.train(asked_text_config(folder, TEXTS, **RUN, model__positions="learned"), folder / "run")
    return folder / "run"


def test_every_token_of_a_long_document_is_scored_once_in_windows(causal, tmp_path):
    run, text = transformer.load(causal), "é\n\n" + prose(60, 99)
    ids = [run.tokenizer.start, *run.tokenizer.encode(text)]
    windows = [ids[first : first + 33] for first in range(0, len(ids) - 1, 32)]
    logits = run.module.head(run.module(None, transformer.Sequences.of([one[:-1] for one in windows])))
    each = np.asarray(jax.nn.log_softmax(logits))
    total = sum(each[row, place, token] for row, one in enumerate(windows) for place, token in enumerate(one[1:]))
    assert len(windows) > 2

    (file := tmp_path / "long.txt").write_text(text)
    scores = json.loads(call("evaluate", f"--workdir={causal}", f"--data={file}", "--json").out)
    assert (scores["documents"], scores["tokens"]) == (1, len(ids) - 1)
    assert scores["loss"] == pytest.approx(-total / (len(ids) - 1), rel=1e-5)
    assert scores["bits_per_byte"] == pytest.approx(-total / math.log(2) / len(text.encode()), rel=1e-5)
    (line,) = map(json.loads, call("score", f"--workdir={causal}", f"--data={file}").out.splitlines())
    assert (line["target"], line["log_probability"]) == (text, pytest.approx(total, rel=1e-5))
    assert len(call("score", f"--workdir={causal}", f"--data={file}", "--documents=line").out.splitlines()) > 2


@pytest.mark.slow
def test_a_model_of_documents_writes_line_breaks(causal):
    assert transformer.load(causal).generate(["the dawn\n the"], max_tokens=3)[0].startswith("the dawn\n the")


@pytest.mark.parametrize(
    "settings",
    [
        SPAN,
        pytest.param(
            {"data__task": "masked_lm", "model__num_encoder_layers": 1, "model__num_decoder_layers": 0}, marks=slow
        ),
        pytest.param({"data__task": "span_corruption", "model__prefix_attention": True}, marks=slow),
        pytest.param({"data__task": "prefix_lm", "model__num_encoder_layers": 1}, marks=slow),
        pytest.param({"data__task": "prefix_lm", "model__prefix_attention": True}, marks=slow),
    ],
    ids=["span", "masked", "span-decoder", "prefix", "prefix-decoder"],
)
def test_each_task_learns_and_is_validated_with_fixed_noise(settings, tmp_path):
    results = transformer.train(asked_text_config(tmp_path, TEXTS, **RUN | settings), workdir := tmp_path / "run")
    assert results["valid"]["loss"] == pytest.approx(metrics(workdir)[-1]["valid_loss"], abs=0.3)
    assert metrics(workdir)[-1]["valid_loss"] == pytest.approx(losses(workdir)[40], abs=0.7)
    assert results["valid"]["loss"] < losses(workdir)[1] - 2
    run, pairs = transformer.load(workdir), [("", TEXTS[0])]
    assert run.evaluate(pairs) == run.evaluate(pairs)
    if settings["data__task"] == "prefix_lm":
        (text,) = run.generate(["the clerk"], max_tokens=4, min_tokens=3)
        assert text.startswith("the clerk") and len(text) > 10
    else:
        assert "Fine-tune it" in refusal("generate", f"--workdir={workdir}")


@slow
def test_a_pre_trained_run_is_fine_tuned_on_other_tasks(causal, tmp_path):
    def child(name, parent, **changes):
        usual = {"train.init_from": str(parent), "train.steps": 2, "train.batch_tokens": 256, "data.valid": "holdout:2"}
        transformer.train(transformer.load_config("finetune", usual | changes), tmp_path / name)
        return transformer.load(tmp_path / name)

    text = {"data.train": str(causal.parent / "documents.jsonl")}
    spans = child("spans", causal, **text, **{"data.task": "span_corruption"})
    assert (spans.tokenizer.size, len(spans.tokenizer.sentinels)) == (420, 100)
    assert child("more", tmp_path / "spans", **text).config.data.task == "span_corruption"

    transformer.train(asked_text_config(tmp_path, TEXTS, **RUN | SPAN), tmp_path / "t5")
    languages = {"data.train": "toy:train", "data.source_language": "en", "data.target_language": "de"}
    assert len(child("pairs", tmp_path / "t5", **languages).translate(["The dog."])) == 1


@slow
def test_a_killed_run_resumes_bit_for_bit_and_on_two_processes_with_the_same_batches(tmp_path):
    settings = RUN | SPAN | {"train__steps": 300, "train__log_every": 1, "model__scan": True, "model__experts": 2}
    settings |= {"optimizer__learning_rate": 1e-3, "train__checkpoint_every": 10, "decode__average_last": 30}
    command = ["train", *tiny_flags(**text_settings(tmp_path, TEXTS, **settings))]
    spawn(*command, f"--workdir={tmp_path / 'whole'}")
    with started(*command, f"--workdir={(killed := tmp_path / 'killed')}") as process:
        wait_until(lambda: (killed / "checkpoints/20").exists(), process)
        process.send_signal(signal.SIGKILL)
    moved = shutil.copytree(killed, tmp_path / "moved")
    assert "Resuming" in spawn(*command, f"--workdir={killed}").err
    assert losses(killed) == losses(tmp_path / "whole")

    with job(*command, f"--workdir={moved}", f"--config.data.cache={tmp_path / 'cache'}") as processes:
        assert "Resuming" in next(iter([ended(one) for one in processes])).err
    assert [one["tokens"] for one in metrics(moved)] == [one["tokens"] for one in metrics(killed)]
    assert list(losses(moved).values())[:60] == pytest.approx(list(losses(killed).values())[:60], abs=1e-4)
