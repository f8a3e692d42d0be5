"""Frozen weights, LoRA and teachers."""

import json
import shutil

import jax
import numpy as np
import pytest

import transformer
from tests.support.commands import call, losses, metrics, refusal
from tests.support.configs import tiny, tiny_config, tiny_flags
from tests.support.models import examples_of, initial_parameters, log_probabilities, model_def_of, one_a_row, weights_of
from transformer.config.resolving import resolve
from transformer.data.loader import Loader
from transformer.data.prepare import prepare
from transformer.experiments.planning import plan
from transformer.runs.checkpoints import Checkpoints
from transformer.runs.workdir import Workdir
from transformer.sharding.mesh import make_mesh
from transformer.training import flops
from transformer.training.step import TrainStep

LIKE_TRAINED = {"model__d_model": 32, "model__d_ff": 64}


def as_saved(workdir, step):
    """With LoRA still apart."""
    run = Workdir(workdir)
    config, tokenizer = run.read_config(), run.read_tokenizer()
    layout = TrainStep(config, tokenizer.size, make_mesh(config)).state
    return jax.device_get(Checkpoints(run, config, tokenizer).restore(step, layout.items(layout.abstract)))


def weights(workdir, **options):
    return jax.device_get(weights_of(transformer.load(workdir, **options)))


@pytest.mark.slow
def test_lora_trains_alone_resumes_and_is_merged_wherever_it_is_used(trained, tmp_path):
    settings = LIKE_TRAINED | {"train__init_from": trained, "model__lora_rank": 2, "optimizer__ema_decay": 0.5}
    settings |= {"optimizer__name": "adafactor", "data__valid": "holdout:4", "decode__checkpoint": "last"}
    results = transformer.train(tiny_config(**settings), tmp_path / "whole")
    parent, saved = weights(trained), as_saved(tmp_path / "whole", 6)
    for item in ("parameters", "ema"):
        assert all(np.array_equal(saved[item][name], array) for name, array in parent.items())
    assert all("lora" in name or name.endswith("count") for name in saved["optimizer"])
    assert results["valid"]["loss"] == pytest.approx(metrics(tmp_path / "whole")[-1]["valid_loss"], abs=1e-5)

    merged, linear = weights(tmp_path / "whole"), "decoder.layers.0.feed_forward.inner"
    change = saved["parameters"][f"{linear}.lora_a"] @ saved["parameters"][f"{linear}.lora_b"]
    assert merged.keys() == parent.keys()
    assert np.abs(change).max() > 1e-3
    np.testing.assert_allclose(merged[f"{linear}.kernel"], parent[f"{linear}.kernel"] + change, atol=1e-6)
    assert call("export", f"--workdir={tmp_path / 'whole'}", f"--output={tmp_path / 'exported'}").status == 0

    for steps in (4, 6):
        transformer.train(tiny_config(train__steps=steps, **settings), tmp_path / "broken")
    assert losses(tmp_path / "broken") == losses(tmp_path / "whole")

    child = tiny_config(train__steps=0, train__init_from=tmp_path / "whole", **LIKE_TRAINED)
    transformer.train(child, tmp_path / "child")
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path / "child", checkpoint="last"), merged)


def test_only_what_the_expression_finds_is_trained(trained, tmp_path):
    config = tiny_config(train__init_from=trained, train__trainable=r"^decoder.*\.bias$", **LIKE_TRAINED)
    transformer.train(config, tmp_path)
    before, after = weights(trained), weights(tmp_path, checkpoint="last")
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {name for name in before if name.startswith("decoder") and name.endswith(".bias")}


def test_frozen_weights_get_no_gradient_and_plan_counts_that():
    def counted_and_planned(**overrides):
        config = tiny(model__d_model=256, model__d_ff=1024, model__dropout=0, **overrides)
        step = TrainStep(config, 600, make_mesh(config, jax.devices()[:1]))
        return step.lower().cost_analysis()["flops"], flops.step_flops(step)

    (full, _), (lora, planned) = counted_and_planned(), counted_and_planned(model__lora_rank=2)
    assert lora < 0.7 * full
    assert planned == pytest.approx(lora, rel=0.15)


@pytest.mark.slow
def test_lora_at_bases_shape_needs_under_a_twentieth_of_the_optimizers_state():
    full, lora = (plan(resolve(transformer.load_config("base", {"model.lora_rank": rank}))) for rank in (0, 8))
    assert lora["trained_parameters"] == lora["parameters"] - 63_045_632 == 8 * (18 * 4 * 1024 + 12 * 2 * 2560)
    assert lora["optimizer_bytes_per_device"] < 0.05 * full["optimizer_bytes_per_device"]


@pytest.mark.slow
def test_frozen_weights_at_bases_shape_are_bit_identical_after_training(tmp_path):
    data = {"data.train": "toy:train", "data.valid": "", "data.test": "", "data.vocab_size": 600, "data.max_length": 32}
    common = data | {"train.batch_tokens": 128, "decode.checkpoint": "last", "optimizer.warmup_steps": 1}
    transformer.train(transformer.load_config("base", common | {"train.steps": 1}), tmp_path / "parent")
    lora = {"train.steps": 3, "train.init_from": tmp_path / "parent", "model.lora_rank": 8, "train.trainable": "lora"}
    transformer.train(transformer.load_config("base", common | lora), tmp_path / "child")
    saved = as_saved(tmp_path / "child", 3)["parameters"]
    assert all(np.array_equal(saved[name], array) for name, array in weights(tmp_path / "parent").items())
    assert all(array.any() for name, array in saved.items() if name.endswith("lora_b"))


@pytest.mark.slow
def test_a_student_learns_the_mean_of_its_teachers_with_their_vocabulary(trained, tmp_path):
    teacher = shutil.copytree(trained, tmp_path / "teacher")
    settings = {"train__teacher": f"{teacher}@120,{teacher}@last", "model__dropout": 0, "data__vocab_size": 333}
    settings |= {"train__teacher_weight": 0.75, "train__label_smoothing": 0, "train__microbatches": 2}
    transformer.train(tiny_config(train__steps=2, **settings), tmp_path / "student")

    student = transformer.load(tmp_path / "student", checkpoint="last")
    assert student.tokenizer.sha256 == transformer.load(teacher).tokenizer.sha256
    config, data = student.config, prepare(student.config, student.tokenizer)
    batch = Loader.of(data.variants, config).batch(1, np.arange(config.rows))
    model_def = model_def_of(student)
    log_q = np.asarray(log_probabilities(model_def, initial_parameters(model_def), batch))
    teachers = [transformer.load(teacher, checkpoint=step) for step in (120, "last")]
    p = np.mean([np.exp(log_probabilities(model_def_of(one), weights_of(one), batch)) for one in teachers], axis=0)
    wanted = 0.75 * p + 0.25 * np.eye(student.tokenizer.size)[batch.labels]
    expected = -(wanted * log_q).sum(-1)[batch.weights > 0].mean()
    assert losses(tmp_path / "student")[1] == pytest.approx(expected, abs=1e-4)

    moved = teacher.rename(tmp_path / "moved")
    resume = ["train", *tiny_flags(train__steps=3, **settings), f"--workdir={tmp_path / 'student'}"]
    assert "does not name the weights" in refusal(*resume, f"--config.train.teacher={moved}@last")
    assert call(*resume, f"--config.train.teacher={moved}@120,{moved}@240").status == 0
    planned = json.loads(call("plan", *tiny_flags(train__teacher=moved), "--json").out)
    assert planned["flops_per_step"] > json.loads(call("plan", *tiny_flags(), "--json").out)["flops_per_step"]


@pytest.mark.parametrize(
    ("students_encoder", "teachers_encoder"),
    [(0, 1), *(pytest.param(*p, marks=pytest.mark.slow) for p in [(1, 1), (1, 0)])],
)
@pytest.mark.slow
def test_a_teacher_reads_each_source_with_its_own_prefix_and_architecture(
    trained, decoder_only, tmp_path, students_encoder, teachers_encoder
):
    teacher = shutil.copytree(trained if teachers_encoder else decoder_only, tmp_path / "teacher")
    saved = json.loads((teacher / "config.json").read_text())
    saved["data"]["source_prefix"] = "Perhaps the dog "
    (teacher / "config.json").write_text(json.dumps(saved))
    pairs = [("A cat sees.", "Eine Katze sieht."), ("The dog sleeps.", "Der Hund schläft.")]
    (tmp_path / "pairs.tsv").write_text("en\tde\n" + "".join(f"{a}\t{b}\n" for a, b in pairs))
    settings = {"train__teacher": teacher, "model__num_encoder_layers": students_encoder, "model__dropout": 0}
    transformer.train(tiny_config(data__train=tmp_path / "pairs.tsv", train__steps=1, **settings), tmp_path / "student")

    def predictions(run, weights):
        sides = (
            run.tokenizer.framed(texts, side)
            for texts, side in zip(zip(*pairs, strict=True), ("source", "target"), strict=True)
        )
        batch = one_a_row(examples_of(*sides, run.tokenizer.start), 32, run.config.model.has_encoder)
        return np.asarray(log_probabilities(model_def_of(run), weights, batch))[batch.weights > 0]

    student, teacher = transformer.load(tmp_path / "student"), transformer.load(teacher)
    p, log_q = (
        np.exp(predictions(teacher, weights_of(teacher))),
        predictions(student, initial_parameters(model_def_of(student))),
    )
    assert losses(tmp_path / "student")[1] == pytest.approx(-(p * log_q).sum(-1).mean(), abs=1e-4)


def test_a_teacher_that_cannot_teach_this_run_is_refused(trained, language_model, tmp_path):
    def message(**overrides):
        return refusal("train", *tiny_flags(**overrides), f"--workdir={tmp_path}")

    assert "is en, but this run is en-de" in message(train__teacher=language_model)
    assert "another vocabulary" in message(train__teacher=trained, data__vocabulary=language_model / "vocabulary.model")
    assert "is not a workdir" in message(train__teacher=tmp_path / "absent")
    assert "has no checkpoint 7" in message(train__teacher=f"{trained}@7")
    cloud = ["launch", "tpu", *tiny_flags(train__teacher=trained), "--workdir=gs://bucket/run", "--dry_run"]
    assert "train.teacher is" in refusal(*cloud)
