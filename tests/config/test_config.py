import dataclasses
import subprocess
import sys

import pytest

import transformer
from transformer.config.resolving import resolve


def resolved(name="base", **overrides):
    return resolve(transformer.load_config(name, {key.replace("__", "."): value for key, value in overrides.items()}))


def test_base_is_the_papers():
    config = resolved()
    model, optimizer, decode = config.model, config.optimizer, config.decode
    assert (model.num_encoder_layers, model.num_decoder_layers, model.d_model, model.d_ff) == (6, 6, 512, 2048)
    assert (model.num_heads, model.d_k, model.d_v, model.dropout, model.attention_dropout) == (8, 64, 64, 0.1, 0)
    assert (model.norm, model.positions, model.activation) == ("post", "sinusoidal", "relu")
    assert (config.train.steps, config.train.batch_tokens, config.train.label_smoothing) == (100_000, 25_000, 0.1)
    assert (optimizer.beta1, optimizer.beta2, optimizer.epsilon, optimizer.warmup_steps) == (0.9, 0.98, 1e-9, 4000)
    assert (optimizer.weight_decay, optimizer.clip_norm, optimizer.ema_decay) == (0, 0, 0)
    assert (decode.beam_size, decode.alpha, decode.max_extra_length, decode.checkpoint) == (4, 0.6, 50, "average")


def test_big_and_the_french_variants():
    big, french = resolved("big"), resolved("big:en-fr")
    assert (big.model.dropout, big.train.steps, big.decode.average_last, big.data.vocab_size) == (
        0.3,
        300_000,
        20,
        37_000,
    )
    assert (french.model.dropout, french.data.vocab_size, french.data.target_language) == (0.1, 32_000, "fr")
    assert french.data.test == "tfds:wmt14_translate/fr-en:test"


def test_the_reference_is_wu_et_als():
    config = resolved("multi30k_reference")
    model, train, optimizer, decode = config.model, config.train, config.optimizer, config.decode
    assert (model.norm, model.dropout, model.qkv_gain**-2, train.label_smoothing) == (
        "post",
        0.3,
        pytest.approx(2),
        0.1,
    )
    assert (optimizer.name, optimizer.beta1, optimizer.beta2, optimizer.epsilon) == ("adam", 0.9, 0.98, 1e-8)
    assert (optimizer.schedule, optimizer.learning_rate, optimizer.warmup_steps) == ("inverse_sqrt", 0.005, 2000)
    assert (train.steps, train.patience, train.eval_every, train.checkpoint_every) == (8000, 10, 62, 62)
    assert (decode.checkpoint, decode.average_last) == ("average", 10)
    assert (decode.beam_size, decode.length_penalty, decode.alpha) == (5, "power", 1)


@pytest.mark.parametrize(
    ("name", "budget"), [("multi30k", 4_000_000), ("multi30k:decoder-only", 4_000_000), ("multi30k:record", 32_100_000)]
)
def test_a_multi30k_recipe_is_within_its_budget_of_tokens(name, budget):
    train = resolved(name).train
    assert train.steps * train.batch_tokens * (2 if train.r_drop else 1) <= budget


def test_the_record_starts_from_nothing_and_reads_the_text_that_the_reference_reads():
    record, reference = resolved("multi30k:record"), resolved("multi30k_reference")
    for key in ("root", "download", "train", "valid", "test", "source_language", "target_language"):
        assert getattr(record.data, key) == getattr(reference.data, key), key
    assert not record.train.init_from


def test_unset_values_follow_the_overrides():
    config = resolved(model__d_model="256", train__steps="1e3", optimizer__warmup_steps=100, data__max_length=99)
    assert (config.model.d_k, config.optimizer.decay_steps, config.data.row_length) == (32, 1000, 99)
    assert config.optimizer.learning_rate == pytest.approx(1 / 160)
    assert resolved("multi30k", optimizer__learning_rate="None").optimizer.learning_rate == (128 * 150) ** -0.5


def test_options_are_free_form_and_other_keys_are_not():
    config = transformer.load_config("base", {"model.options.reach": "4", "model.options.kind": "t5"})
    config.model.options.scale = 0.5
    assert resolve(config).model.options == {"reach": 4, "kind": "t5", "scale": 0.5}
    assert transformer.load_config("finetune", {"model.options.reach": "4"}).model.options.reach == 4
    with pytest.raises(AttributeError, match="d_model"):
        config.model.dmodel = 8


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model__dmodel": 8}, "Did you mean model.d_model"),
        ({"steps": 8}, "Did you mean train.steps"),
        ({"model__num_heads": 7}, "num_heads=7 does not divide model.d_model=512"),
        ({"model__d_model": 0}, "model.d_model is 0; it must be 1 or more"),
        ({"model__d_ff": "1.5"}, "whole number"),
        ({"model__d_ff": True}, "whole number"),
        ({"model__dropout": 1}, "below 1"),
        ({"optimizer__learning_rate": "nan"}, "finite"),
        ({"model__norm": "middle"}, "post, pre"),
        ({"model__attention": "scaled"}, "Did you mean scaled_dot"),
        ({"model__positions": "rotary", "model__d_k": 3}, "Make it even"),
        ({"data__row_length": 100}, "cannot hold a sentence"),
        ({"train__batch_tokens": 100}, "Raise train.batch_tokens to 256"),
        ({"train__patience": 2, "data__valid": ""}, "needs a validation set"),
        ({"decode__checkpoint": "ema"}, "optimizer.ema_decay"),
        ({"train__steps": 0}, "Raise it, or set train.init_from"),
        ({"mesh__fsdp": -1}, "Only one"),
        ({"data__target_language": "EN"}, "both"),
    ],
)
def test_impossible_values_are_refused(overrides, message):
    with pytest.raises(transformer.UserError, match=message):
        resolved(**overrides)


def test_a_users_file_with_a_variant(tmp_path):
    file = tmp_path / "my:config.py"
    file.write_text(
        "import transformer\n"
        "def get_config(size='8'):\n"
        "    config = transformer.load_config('base')\n"
        "    config.model.d_ff = int(size)\n"
        "    return config\n"
    )
    assert resolved(file).model == dataclasses.replace(resolved().model, d_ff=8)
    assert resolved(f"{file}:64").model.d_ff == 64
    with pytest.raises(transformer.UserError, match="line 4: ValueError"):
        resolved(f"{file}:wide")


@pytest.mark.parametrize(
    ("name", "message"),
    [("multi30", "Did you mean multi30k"), ("base:en-xx", "no variant"), ("quickstart:a", "no variants")],
)
def test_unknown_configs_are_refused(name, message):
    with pytest.raises(transformer.UserError, match=message):
        transformer.load_config(name)


def test_configs_and_help_do_not_import_jax():
    program = (
        "import sys, transformer; from transformer.cli.main import COMMANDS, run; transformer.load_config('big');"
        "assert all(run([command, '--help']) == 0 for command in COMMANDS); assert 'jax' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0
