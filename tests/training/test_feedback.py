"""Training on preferences and rewards, from a workdir to a workdir."""

import json
import math
import shutil
import signal
import statistics
from pathlib import Path

import numpy as np
import pytest

import transformer
from tests.support.commands import call, ended, job, losses, metrics, spawn, started, wait_until
from tests.support.configs import tiny
from tests.support.published import PAIRS, write_model
from transformer.training.objectives import dpo

BREVITY = "tests.support.rewards:brevity"


@pytest.fixture(scope="module")
def preferences(tmp_path_factory):
    """The chosen output is the shorter one."""
    file = tmp_path_factory.mktemp("preferences") / "train.jsonl"
    records = ({"prompt": source, "chosen": target.split()[0], "rejected": target} for source, target in PAIRS)
    file.write_text("\n".join(map(json.dumps, records)))
    return file


def settings(parent, data="toy:train", **changes):
    usual = {"train.init_from": parent, "data.train": data, "data.valid": "holdout:6", "train.steps": 4}
    usual |= {"train.batch_tokens": 256, "train.log_every": 1, "train.eval_every": 4, "train.checkpoint_every": 2}
    usual |= {"train.patience": 0, "optimizer.learning_rate": 2e-3, "optimizer.warmup_steps": 0, "decode.beam_size": 1}
    return usual | {key.replace("__", "."): value for key, value in changes.items()}


def train(objective, workdir, *arguments, **changes):
    return transformer.train(transformer.load_config(f"finetune:{objective}", settings(*arguments, **changes)), workdir)


def flags(objective, *arguments, **changes):
    return [
        f"--config=finetune:{objective}",
        *(f"--config.{k}={v}" for k, v in settings(*arguments, **changes).items()),
    ]


def assert_same_losses(first, second):
    assert losses(first).keys() == losses(second).keys()
    np.testing.assert_allclose([*losses(first).values()], [*losses(second).values()], rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("parent", ["trained", pytest.param("decoder_only", marks=pytest.mark.slow)])
def test_validation_gives_the_dpo_loss_of_the_scores_before_and_after(parent, preferences, request, tmp_path):
    parent, valid = request.getfixturevalue(parent), tmp_path / "valid.jsonl"
    valid.write_text("\n".join(preferences.read_text().splitlines()[:21]))
    train(
        "dpo",
        tmp_path / "run",
        parent,
        preferences,
        data__valid=valid,
        train__options={"beta": 0.3},
        model__lora_rank=2,
        train__microbatches=2,
    )
    records = list(map(json.loads, valid.read_text().splitlines()))

    def log_odds(workdir):
        score = transformer.load(workdir).score
        sides = (score([(one["prompt"], one[side]) for one in records]) for side in ("chosen", "rejected"))
        return np.array([a.log_probability - b.log_probability for a, b in zip(*sides, strict=True)])

    margins, logged = 0.3 * (log_odds(tmp_path / "run") - log_odds(parent)), metrics(tmp_path / "run")
    assert logged[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert logged[-1]["valid_loss"] == pytest.approx(np.log1p(np.exp(-margins)).mean(), abs=1e-4)
    assert logged[-1]["valid_margin"] == pytest.approx(margins.mean(), abs=1e-4) and margins.mean() > 0.02


def test_a_reward_gets_each_prompts_own_text_and_its_run_counts_what_it_ran(trained, tmp_path):
    (tmp_path / "pairs.tsv").write_text("source\ttarget\nA dog.\tHund\nThe  cat ☃.\tKatze!\n")
    reward = "tests.support.rewards:length_of_the_reference"
    options = {"prompts": 2, "samples": 3}
    train(
        "minimum_risk",
        tmp_path / "run",
        trained,
        tmp_path / "pairs.tsv",
        data__valid="",
        train__reward=reward,
        train__options=options,
    )
    logged = metrics(tmp_path / "run")
    assert {line["reward"] for line in logged} == {(604 + 1106) / 2}
    assert [line["loss"] for line in logged] == pytest.approx([-855] * 4)
    assert all(line["gradient_norm"] == 0 and abs(line["kl"]) < 1e-6 for line in logged)
    assert all(line["tokens"] == pytest.approx(6 * line["length"]) for line in logged)
    assert (
        len({line["flops"] / n for line, n in zip(logged, np.cumsum([x["microbatches"] for x in logged]), strict=True)})
        == 1
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train__objective": "dpo"}, "data.task=preference goes with"),
        ({"data__task": "preference"}, "data.task=preference goes with"),
        ({"train__objective": "grpo"}, "goes with a train.reward"),
        ({"train__reward": "chrf"}, "goes with a train.reward"),
        ({"data__task": "prompts"}, "has no targets"),
        ({"train__objective": "ppo"}, "train.objective is 'ppo'"),
        ({"train__objective": "grpo", "train__reward": "chrf", "train__options": {"samples": 1}}, "from 2 to"),
        (
            {"train__objective": "grpo", "train__reward": "chrf", "train__options": {"alpha": 1}},
            "grpo has beta, prompts",
        ),
        ({"train__objective": "grpo", "train__reward": "chrf", "data__copy_noise": 0.1}, "data.copy_noise cannot"),
        ({"train__objective": "dpo", "data__task": "preference", "train__options": {"beta": -1}}, "0 or more"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(changes, message):
    with pytest.raises(transformer.UserError, match=message):
        tiny(**changes)


def test_data_that_does_not_suit_the_objective_is_refused(trained, preferences, tmp_path):
    (tmp_path / "prompts.txt").write_text("A dog.\nA cat.\n")
    with pytest.raises(transformer.UserError, match="no rejected output"):
        train("dpo", tmp_path / "a", trained)
    with pytest.raises(transformer.UserError, match="has no preference to measure"):
        train("dpo", tmp_path / "b", trained, preferences, data__valid="toy:valid")
    with pytest.raises(transformer.UserError, match="chrF needs references"):
        train("grpo", tmp_path / "c", trained, tmp_path / "prompts.txt")


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["minimum_risk", "grpo"])
def test_a_reward_for_short_outputs_shortens_the_quickstart_models(objective, tmp_path_factory, tmp_path):
    transformer.train(transformer.load_config("quickstart"), parent := tmp_path_factory.getbasetemp() / "quickstart")
    sources = [source for source, _ in PAIRS]
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(sources))
    changes = {"train.init_from": parent, "data.train": prompts, "data.valid": "holdout:20", "train.steps": 80}
    changes |= {"train.reward": BREVITY, "optimizer.learning_rate": 5e-4}
    results = transformer.train(transformer.load_config(f"finetune:{objective}", changes), tmp_path / "run")
    before, after = (
        statistics.fmean(map(len, transformer.load(one).translate(sources))) for one in (parent, tmp_path / "run")
    )
    logged = metrics(tmp_path / "run")
    assert after < 0.9 * before
    assert logged[-1]["length"] < logged[0]["length"] and logged[-1]["kl"] > logged[0]["kl"]
    assert results["valid"]["reward"] == pytest.approx(-logged[-1]["valid_loss"])
    assert transformer.compare(tmp_path / "run").rows[0]["score"] == results["valid"]["reward"]


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_a_killed_run_resumes_bit_for_bit_without_its_parent(objective, trained, preferences, tmp_path):
    shutil.copytree(trained, parent := tmp_path / "parent")
    command = ["train", *flags(objective, parent, preferences, train__steps=40, data__valid="")]
    spawn(*command, f"--workdir={tmp_path}/whole")
    with started(*command, f"--workdir={tmp_path}/killed") as process:
        wait_until(lambda: len(losses(tmp_path / "killed")) >= 7, process)
        process.send_signal(signal.SIGKILL)
    assert len(losses(tmp_path / "killed")) < 40
    shutil.rmtree(parent)
    assert "Resuming after step" in spawn(*command, f"--workdir={tmp_path}/killed").err
    whole, killed = (
        [line | {"tokens_per_second": 0} for line in metrics(tmp_path / one)] for one in ("whole", "killed")
    )
    assert whole == killed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "parent", "changes", "layout"),
    [
        ("dpo", "trained", {}, {"mesh__tensor": 2, "model__scan": True, "train__microbatches": 2}),
        ("cpo", "decoder_only", {"model__lora_rank": 2}, {"mesh__fsdp": 2}),
        ("minimum_risk", "decoder_only", {"model__lora_rank": 2}, {"train__microbatches": 1, "model__scan": True}),
        ("grpo", "trained", {}, {"mesh__fsdp": 2, "mesh__tensor": 2, "train__microbatches": 2}),
    ],
)
def test_two_processes_of_two_devices_give_the_losses_of_one(
    objective, parent, changes, layout, preferences, request, tmp_path
):
    changes = changes | {"train__options": {"prompts": 5, "samples": 3} if objective not in ("dpo", "cpo") else {}}
    parent = request.getfixturevalue(parent)
    train(objective, tmp_path / "one", parent, preferences, **changes)
    with job(
        "train", *flags(objective, parent, preferences, **changes, **layout), f"--workdir={tmp_path}/two", devices=2
    ) as both:
        list(map(ended, both))
    assert_same_losses(tmp_path / "one", tmp_path / "two")
    first, second = (metrics(tmp_path / one)[-1]["valid_loss"] for one in ("one", "two"))
    assert first == pytest.approx(second, rel=1e-3)


@pytest.mark.slow
def test_a_copy_of_an_objectives_file_trains_as_the_original(trained, preferences, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(dpo.__file__, "my_dpo.py")
    train("dpo", tmp_path / "original", trained, preferences)
    train("dpo", tmp_path / "copy", trained, preferences, train__objective="my_dpo:objective", data__task="preference")
    assert losses(tmp_path / "original") == losses(tmp_path / "copy")


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_a_chat_model_trains_on_conversations(objective, tmp_path):
    transformer.import_model(write_model(tmp_path / "theirs", "llama"), tmp_path / "parent")
    records = [{"prompt": [{"role": "user", "content": source[:20]}]} for source, _ in PAIRS]
    if objective == "dpo":
        replies = {side: [{"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
        records = [one | replies for one in records]
    (tmp_path / "valid.txt").write_text("Far too long. " * 100)
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    changes = {"train__reward": BREVITY, "train__options": {"prompts": 3, "samples": 2}} if objective == "grpo" else {}
    changes |= {"data__valid": tmp_path / "valid.txt"} if objective == "grpo" else {}
    train(
        objective,
        tmp_path / "run",
        tmp_path / "parent",
        tmp_path / "chats.jsonl",
        model__lora_rank=2,
        decode__max_tokens=8,
        **changes,
    )
    last = metrics(tmp_path / "run")[-1]
    assert last["valid_accuracy"] == 1 if objective == "dpo" else 0 < last["valid_length"] <= 8
    assert call("generate", f"--workdir={tmp_path}/run", "--chat", "--prompt=Hello", "--max_tokens=3").status == 0


@pytest.mark.slow
def test_the_recipe_prefers_the_best_sample_to_the_worst(trained, tmp_path):
    from examples import make_preferences

    (tmp_path / "pairs.tsv").write_text("\n".join(map("\t".join, PAIRS[:12])))
    make_preferences.main(str(trained), str(tmp_path / "pairs.tsv"), str(tmp_path / "out.jsonl"))
    records, chrf = (
        list(map(json.loads, Path(tmp_path, "out.jsonl").read_text().splitlines())),
        transformer.load_metric("chrf"),
    )
    assert len(records) > 8
    for one in records:
        better, worse = chrf([one["chosen"], one["rejected"]], [dict(PAIRS)[one["prompt"]]] * 2)
        assert better > worse
