import json
import logging
import math
import os
import re
import shutil
import signal

import jax
import numpy as np
import pytest

import transformer
from tests.support import own_modules
from tests.support.commands import call, losses, metrics, refusal
from tests.support.configs import tiny_config, tiny_flags
from tests.support.models import weights_of
from transformer.config.resolving import resolve
from transformer.corpora.languages import Languages
from transformer.corpora.toy import read_toy
from transformer.training import memory, run
from transformer.training.reporting import Reporter


def weights(workdir, checkpoint="last"):
    return jax.device_get(weights_of(transformer.load(workdir, checkpoint=checkpoint)))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("whole")
    transformer.train(tiny_config(), workdir)
    return workdir


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


def test_a_run_learns_and_records_what_it_did(trained):
    records, results = metrics(trained), json.loads((trained / "results.json").read_text())
    assert [record["step"] for record in records] == [1, *range(40, 241, 40)]
    assert records[-1]["loss"] < records[0]["loss"] / 2
    assert all(record["tokens_per_second"] > 0 for record in records)
    assert [record["step"] for record in records if "valid_bleu" in record] == [120, 240]
    assert records[-1]["valid_perplexity"] == pytest.approx(math.exp(records[-1]["valid_loss"]))
    assert results["valid"]["bleu"] == pytest.approx(records[-1]["valid_bleu"])
    files = [f"--hypothesis={trained}/translations/test.txt", f"--reference={trained}/translations/test.reference.txt"]
    assert json.loads(call("bleu", *files, "--json").out)["bleu"] == results["test"]["bleu"] > 10
    (start,) = json.loads((trained / "provenance.json").read_text())
    assert (start["versions"]["jax"], set(start["data"])) == (jax.__version__, {"train", "valid", "test"})


def test_tensorboard_reads_the_events(trained):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(trained / "tensorboard")).Reload().Scalars("loss")
    assert {event.step: event.value for event in events} == losses(trained)


def test_the_step_compiles_once(tmp_path, caplog):
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        transformer.train(tiny_config(), tmp_path)
    assert sum(message.startswith("Compiling jit(update)") for message in caplog.messages) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_raises_and_the_run_resumes_exactly(whole, tmp_path, monkeypatch, number):
    log = Reporter.log

    def log_and_signal(self, step, *rest):
        log(self, step, *rest)
        if step == 2:
            os.kill(os.getpid(), number)

    monkeypatch.setattr(Reporter, "log", log_and_signal)
    handler = signal.getsignal(number)
    with pytest.raises(transformer.Interrupted, match="Step 3 is saved"):
        transformer.train(tiny_config(), tmp_path)
    assert signal.getsignal(number) is handler
    assert transformer.train(tiny_config(), tmp_path)["step"] == 6
    assert [(r["step"], r["loss"]) for r in metrics(tmp_path)] == list(losses(whole).items())
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path), weights(whole))


def test_a_finished_run_does_no_more_until_its_steps_are_raised(copy, whole):
    assert "already finished" in call("train", *tiny_flags(), f"--workdir={copy}").err
    assert metrics(copy) == metrics(whole)
    transformer.train(tiny_config(train__steps=8, train__log_every=4, decode__beam_size=2), copy)
    assert list(losses(copy)) == [1, 2, 3, 4, 5, 6, 8]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model__d_ff": 64}, "--config.model.d_ff=32"),
        ({"train__init_from": "other"}, "--config.train.init_from=''"),
        ({"seed": 1}, "--config.seed=0"),
        ({"optimizer__warmup_steps": 5}, "--config.optimizer.warmup_steps=10"),
        ({"data__train": "toy:test"}, "The content of data.train"),
        ({"data__valid": "toy:valid"}, "The content of data.valid"),
    ],
)
def test_a_resume_that_would_change_the_run_is_refused(copy, whole, change, message):
    assert message in refusal("train", *tiny_flags(**change), f"--workdir={copy}")
    assert (copy / "config.json").read_text() == (whole / "config.json").read_text()


@pytest.mark.slow
def test_more_steps_after_a_linear_schedule_are_refused_with_a_way_that_learns(tmp_path):
    transformer.train(tiny_config(optimizer__schedule="linear"), tmp_path / "run")
    for kept in ({}, {"optimizer__decay_steps": 6}):
        longer = tiny_flags(optimizer__schedule="linear", train__steps=9, **kept)
        message = refusal("train", *longer, f"--workdir={tmp_path}/run")
        assert "decays to zero at step 6" in message
    advised = re.search(r"--config.train.init_from=\S+@last", message)[0]
    longer = tiny_flags(optimizer__schedule="linear", train__steps=9)
    assert call("train", *longer, advised, f"--workdir={tmp_path}/more").status == 0
    assert min(record["learning_rate"] for record in metrics(tmp_path / "more")) > 0
    assert losses(tmp_path / "more")[1] < losses(tmp_path / "run")[1] - 0.1


def test_a_resume_on_other_data_is_refused_without_provenance_too(copy):
    (copy / "provenance.json").unlink()
    assert "The content of data.train" in refusal("train", *tiny_flags(data__train="toy:test"), f"--workdir={copy}")
    assert transformer.train(tiny_config(train__steps=7), copy)["step"] == 7


@pytest.mark.parametrize("step", [0, 3, 8])
def test_a_checkpoint_that_will_never_be_saved_is_refused_before_training(tmp_path, step):
    message = refusal("train", *tiny_flags(decode__checkpoint=step, data__valid="holdout:4"), f"--workdir={tmp_path}")
    assert "train.checkpoint_every=2" in message
    assert not metrics(tmp_path)


@pytest.mark.slow
def test_a_researchers_draws_are_fresh_in_each_step_and_microbatch_and_survive_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr("transformer.training.run.require_no_leak", lambda *_: None)  # It draws too.

    def draws(workdir, steps):
        own_modules.DRAWS.clear()
        own = {"model__encoder_layer": "tests.support.own_modules:NoisyLayer", "model__options__tell": True}
        transformer.train(tiny_config(**own, train__microbatches=2, train__steps=steps), workdir)
        return list(own_modules.DRAWS)

    unbroken = draws(tmp_path / "unbroken", 3)
    assert [len(set(kind)) for kind in zip(*unbroken, strict=True)] == [1, 6, 6]
    assert sorted(draws(tmp_path / "resumed", 2) + draws(tmp_path / "resumed", 3)) == sorted(unbroken)


@pytest.mark.slow
def test_fine_tuning_keeps_the_parents_decoding_and_may_change_its_options(tmp_path):
    decoding = {"decode__beam_size": 7, "decode__alpha": 1.5, "decode__length_penalty": "power"}
    transformer.train(tiny_config(**decoding, model__options__a=1, model__options__b=2), tmp_path / "parent")
    overrides = {"train.init_from": tmp_path / "parent", "data.train": "toy:test", "data.valid": "", "train.steps": 0}
    overrides |= {"train.patience": 0, "model.options.b": 3, "decode.alpha": 0.5}
    transformer.train(transformer.load_config("finetune", overrides), tmp_path / "child")
    config = transformer.load(tmp_path / "child").config
    assert (config.decode.beam_size, config.decode.length_penalty, config.decode.alpha) == (7, "power", 0.5)
    assert config.model.options == {"a": 1, "b": 3}


def test_the_data_may_move_and_change_format(copy, tmp_path):
    pairs = read_toy("train", Languages("en", "de"))
    (tmp_path / "toy.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in pairs))
    assert transformer.train(tiny_config(data__root=tmp_path, data__train="toy.tsv", train__steps=7), copy)["step"] == 7


@pytest.mark.slow
def test_a_loss_that_is_not_finite_stops_the_run_and_leaves_the_last_good_checkpoint(tmp_path, monkeypatch):
    compile_step = memory.compile_if_it_fits

    def poisoned(step):
        compiled = compile_step(step)

        def update(state, batch, number):
            bad = jax.tree.map(lambda array: array * np.nan, state.parameters)
            return compiled(state._replace(trained=bad) if number == 4 else state, batch, number)

        return update

    monkeypatch.setattr(memory, "compile_if_it_fits", poisoned)
    result = call("train", *tiny_flags(), f"--workdir={tmp_path}")
    assert result.status == 1
    assert "loss is not finite (nan) at step 4" in result.err
    assert (list(losses(tmp_path)), os.listdir(tmp_path / "checkpoints")) == ([1, 2, 3], ["2"])
    assert all(np.isfinite(array).all() for array in weights(tmp_path).values())


@pytest.mark.slow
def test_early_stopping_and_the_checkpoints_that_are_kept(tmp_path, monkeypatch):
    scripted = iter([5.0, 6.0, 3.0, 4.0, 4.0, 4.0, 4.0, 4.0, 4.0, 1.0])
    monkeypatch.setattr(
        run.Validator, "__call__", lambda *_: ({"valid_loss": next(scripted), "valid_perplexity": 1.0}, {})
    )
    monkeypatch.setattr(run, "score_finished_run", lambda workdir, data, step, with_test: step)
    config = tiny_config(data__valid="toy:valid", train__steps=50, train__eval_every=1, train__patience=6)
    config.decode.average_last = 3
    assert transformer.train(config, tmp_path) == transformer.train(config, tmp_path) == 9
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["3", "6", "8", "9"]
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path, "best"), weights(tmp_path, 3))


@pytest.mark.slow
def test_some_validations_measure_only_the_loss(tmp_path):
    config = tiny_config(data__valid="holdout:4", train__steps=7, train__eval_every=2, train__evals_per_bleu=2)
    transformer.train(config, tmp_path)
    assert [record["step"] for record in metrics(tmp_path) if "valid_loss" in record] == [2, 4, 6, 7]
    assert [record["step"] for record in metrics(tmp_path) if "valid_bleu" in record] == [4, 7]


def test_a_step_that_cannot_fit_is_refused_before_it_runs(tmp_path):
    shape = {"data__max_length": 16384, "train__batch_tokens": 16384 * 512, "model__attention": "additive"}
    message = refusal("train", *tiny_flags(**shape), f"--workdir={tmp_path}")
    assert "train.microbatches" in message
    assert "Additive attention" in message


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path):
    for name, content in [("thesis.tex", "precious"), ("config.json", '{"theirs": 1}')]:
        (tmp_path / name).write_text(content)
        assert "not a workdir" in refusal("train", *tiny_flags(), f"--workdir={tmp_path}")
        assert (tmp_path / name).read_text() == content
    assert sorted(os.listdir(tmp_path)) == ["config.json", "thesis.tex"]


@pytest.mark.slow
def test_a_researchers_attention_trains_reloads_and_decodes(tmp_path):
    own = {"model__attention": "tests.support.own_modules:RelativeAttention", "model__options__reach": 2}
    transformer.train(tiny_config(**own, train__checkpoint_every=3), tmp_path)
    assert "--trust_code" in refusal("score", f"--workdir={tmp_path}", "--data=toy:test")
    early, late = (transformer.load(tmp_path, checkpoint=step, trust_code=True) for step in (3, 6))
    tables = [weights_of(run)["decoder.layers.0.self_attention.attention.distance_keys"] for run in (early, late)]
    assert tables[0].shape == (5, 8)
    assert not np.allclose(*tables)
    assert late.nbest(["The dog sees the cat."], 1)[0][0].log_probability < 0
    child = ["train", "--config=finetune", f"--config.train.init_from={tmp_path}", "--config.data.train=toy:test"]
    assert "--trust_code" in refusal(*child, f"--workdir={tmp_path}/child")


@pytest.mark.slow
def test_fine_tuning_takes_the_model_and_the_vocabulary_from_its_parent(trained, tmp_path):
    parent = shutil.copytree(trained, tmp_path / "parent")
    overrides = {"train.init_from": f"{parent}@120", "data.train": "toy:test", "data.valid": "", "train.patience": 0}
    config = transformer.load_config("finetune", overrides | {"train.steps": 1, "train.batch_tokens": 128})
    transformer.train(config, tmp_path / "child")
    assert (tmp_path / "child/vocabulary.model").read_bytes() == (trained / "vocabulary.model").read_bytes()
    moved = jax.tree.map(lambda a, b: abs(a - b).max(), weights(tmp_path / "child"), weights(trained, 120))
    assert 0 < max(moved.values()) < 1.1 * metrics(tmp_path / "child")[0]["learning_rate"]  # Adam's first step.

    config.model.norm = "post"
    with pytest.raises(transformer.UserError, match=r"model\.norm is pre there and post here"):
        transformer.train(config, tmp_path / "other")
    config.model.norm = None
    shutil.rmtree(parent)
    assert transformer.train(config, tmp_path / "child")["step"] == 1
    assert "--config.train.init_from=WORKDIR" in refusal("train", "--config=finetune", f"--workdir={tmp_path}/none")


@pytest.mark.slow
def test_a_run_of_no_steps_holds_its_parents_weights_and_can_go_on(whole, tmp_path):
    config = tiny_config(
        train__init_from=f"{whole}@4", train__steps=0, optimizer__ema_decay=0.9, data__valid="holdout:4"
    )
    config.decode.checkpoint = "ema"
    results = transformer.train(config, tmp_path)
    assert (results["step"], results["valid"]["sentences"]) == (0, 4)
    for checkpoint in ("ema", "best", "average"):
        jax.tree.map(np.testing.assert_array_equal, weights(tmp_path, checkpoint), weights(whole, 4))
    assert transformer.train(config, tmp_path) == results
    config.train.steps = 2
    assert transformer.train(config, tmp_path)["step"] == 2


@pytest.mark.slow
def test_a_config_key_writes_a_trace_of_the_step(tmp_path):
    transformer.train(tiny_config(train__profile_steps=2), tmp_path)
    (trace,) = tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb")
    lines = [line for plane in jax.profiler.ProfileData.from_file(str(trace)).planes for line in plane.lines]
    assert (
        len(
            {
                dict(e.stats)["run_id"]
                for line in lines
                for e in line.events
                if ("hlo_module", "jit_update") in list(e.stats)
            }
        )
        == 2
    )


@pytest.mark.parametrize("name", ["", "config.json"])
def test_a_runs_own_config_resumes_it(whole, copy, name):
    shutil.rmtree(copy / "checkpoints/6")
    assert f"--config={copy}" in refusal("train", "--config=quickstart", f"--workdir={copy}")
    assert call("train", f"--config={copy / name}", f"--workdir={copy}").status == 0
    assert losses(copy) == losses(whole)


def test_what_a_runs_config_worked_out_follows_a_change(whole):
    changes = {"train.steps": 50, "model.d_model": 32, "data.max_length": 40, "optimizer.schedule": "linear"}
    config = resolve(transformer.load_config(whole, changes))
    assert (config.optimizer.decay_steps, config.model.d_k, config.data.row_length) == (50, 16, 40)
    assert resolve(transformer.load_config(whole)) == transformer.load(whole).config


def test_a_child_has_the_config_that_was_asked_for_whatever_its_parent_had(whole, tmp_path):
    transformer.train(tiny_config(train__init_from=whole, train__steps=0, optimizer__weight_decay=0.3), tmp_path / "a")
    assert transformer.load(tmp_path / "a").config.optimizer.weight_decay == 0.3
    with pytest.raises(transformer.UserError, match=r"model\.positions is sinusoidal there and rotary here"):
        transformer.train(tiny_config(train__init_from=whole, model__positions="rotary"), tmp_path / "b")
