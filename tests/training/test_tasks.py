"""Any architecture reads the examples of any task that it can."""

import dataclasses
import json
import math

import jax
import numpy as np
import pytest

import transformer
from tests.support.commands import call, losses, metrics, refusal
from tests.support.configs import tiny, tiny_config, tiny_flags
from tests.support.models import initial_parameters, model_def_of
from tests.support.preparing import PAIRS
from transformer.config.resolving import resolve
from transformer.data.loader import Loader
from transformer.data.prepare import prepare
from transformer.experiments.planning import plan
from transformer.runs.run_config import settle

OWN = "tests.support.own_training"


def log_probabilities(model, start, source, target):
    """Of each target token, by the plain forward pass over one example that is laid out by hand."""
    if model.config.has_encoder:
        inputs = transformer.Sequences.of([source], 40), transformer.Sequences.of([[start, *target[:-1]]], 80)
    else:
        text = transformer.Sequences.of([[start, *source, *target[:-1]]], 80)
        inputs = None, text._replace(is_prompt=(np.arange(80) < len(source))[None])
    first = 0 if model.config.has_encoder else len(source)
    return np.asarray(_forward(model, *inputs))[0, first + np.arange(len(target)), target]


_forward = jax.jit(lambda model, *inputs: jax.nn.log_softmax(model.head(model(*inputs))))


def test_a_decoder_only_translator_scores_the_target_after_its_source(decoder_only):
    run, (source, target) = transformer.load(decoder_only), PAIRS[0]
    ids = run.tokenizer.framed([source], "source")[0], run.tokenizer.framed([target], "target")[0]
    right, wrong = run.score([(source, target), (PAIRS[1][0], target)])
    assert right == (
        pytest.approx(log_probabilities(run.module, run.tokenizer.start, *ids).sum(), abs=1e-3),
        len(ids[1]),
    )
    assert right.log_probability > wrong.log_probability + 1


def test_a_decoder_only_translator_translates_and_is_drawn_and_compared(decoder_only, trained):
    run, source = transformer.load(decoder_only), PAIRS[0][0]
    ((best,),) = run.nbest([source], 1, prefix="Der")
    ids = run.tokenizer.framed([source], "source")[0], run.tokenizer.ids(best.pieces)
    assert best.text.startswith("Der")
    assert best.log_probability == pytest.approx(
        log_probabilities(run.module, run.tokenizer.start, *ids).sum(), abs=1e-3
    )
    assert best.score == pytest.approx(best.log_probability / ((5 + len(best.pieces)) / 6) ** 0.6, abs=1e-4)

    (heads,) = run.attention(*PAIRS[0]).kinds.values()
    later = np.triu(heads.weights[0, 0], 1)
    assert heads.keys[:2] == ["<s>", source.split()[0]]
    assert later[: len(ids[0]), : len(ids[0])].any() and not later[:, len(ids[0]) :].any()

    row = transformer.compare([trained, decoder_only]).rows[1]
    assert row["score"] == json.loads((decoder_only / "results.json").read_text())["valid"]["bleu"]
    assert row["p_test_set"] is not None
    with pytest.raises(transformer.UserError, match="translate"):
        run.generate(["The"])
    with pytest.raises(transformer.UserError, match="has an encoder"):
        transformer.load([decoder_only, trained])


def test_a_language_model_takes_a_source_as_its_prompt(language_model):
    run = transformer.load(language_model)
    prompt, rest = run.tokenizer.encode("The small"), run.tokenizer.framed(["dog sleeps."], "target")[0]
    (scored,) = run.score([("The small", "dog sleeps.")])
    expected = log_probabilities(run.module, run.tokenizer.start, [], prompt + rest)[len(prompt) :].sum()
    assert scored == (pytest.approx(expected, abs=1e-3), len(rest))
    for name, more in [("language_model", {}), ("finetune", {"train.init_from": language_model})]:
        assert settle(transformer.load_config(name, more | {"data.source_language": "de"})).data.task == "seq2seq"
        assert settle(transformer.load_config(name, more)).data.task == "causal_lm"


@pytest.mark.parametrize("encoder_layers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_training_and_validation_weigh_a_researchers_examples(trained, tmp_path, encoder_layers):
    (tmp_path / "pairs.tsv").write_text("en\tde\n" + "".join(f"{a}\t{b}\n" for a, b in PAIRS[:2]))
    settings = {"data__task": f"{OWN}:there_and_back", "data__options__back": 0.25, "data__noise_variants": 1}
    settings |= dict.fromkeys(("data__train", "data__valid"), tmp_path / "pairs.tsv")
    settings |= {"model__num_encoder_layers": encoder_layers, "model__dropout": 0, "train__label_smoothing": 0}
    settings |= {
        "data__vocabulary": trained / "vocabulary.model",
        "data__drop_overlap": False,
        "data__max_length": 40,
        "data__row_length": 320,
        "train__batch_tokens": 320,
    }
    results = transformer.train(tiny_config(train__steps=1, **settings), tmp_path / "run")

    run = transformer.load(tmp_path / "run", trust_code=True)
    ids = [run.tokenizer.framed(pair, "target") for pair in PAIRS[:2]]

    def loss(model):
        there, back = ([-log_probabilities(model, run.tokenizer.start, *one[::way]) for one in ids] for way in (1, -1))
        there = np.concatenate([one[1:] for one in there])
        return (there.sum() + 0.25 * np.concatenate(back).sum()) / (len(there) + 0.25 * len(np.concatenate(back)))

    model_def = model_def_of(run)
    assert losses(tmp_path / "run")[1] == pytest.approx(loss(model_def.merge(initial_parameters(model_def))), abs=1e-4)
    assert metrics(tmp_path / "run")[0]["tokens"] == sum(len(side) for pair in ids for side in pair)
    assert results["valid"]["loss"] == pytest.approx(loss(run.module), abs=1e-4)
    assert run.evaluate(PAIRS[:2])["perplexity"] == pytest.approx(math.exp(results["valid"]["loss"]))
    with pytest.raises(transformer.UserError, match="trust_code"):
        transformer.load(tmp_path / "run").evaluate(PAIRS[:2])


@pytest.mark.slow
def test_a_tasks_fields_reach_the_batch_beside_their_tokens():
    config = tiny(data__task=f"{OWN}:there_and_back", data__options__back=0.25, model__num_encoder_layers=0)
    batch = Loader.of(prepare(config).variants, config).batch(1, np.arange(config.rows))
    np.testing.assert_array_equal(batch.fields["ids"], batch.labels * batch.target.is_target)
    assert set(batch.weights[batch.target.is_target]) == {0, 0.25, 1}
    assert not batch.weights[~batch.target.is_target].any()


def test_both_architectures_get_the_same_pairs():
    both = [tiny(model__num_encoder_layers=layers, model__positions="learned") for layers in (1, 0)]
    assert prepare(both[0]).hashes == prepare(both[1]).hashes
    assert (both[1].row_lengths, both[1].model.max_positions) == ((0, 64), 64)
    short = prepare(tiny(model__num_encoder_layers=0, data__row_length=32))
    assert short.variants[0].examples.lengths.sum(axis=1).max() == 32
    assert list(short.dropped) == ["longer than 32 with source and target in one row"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"data__task": "causal_lm"}, "model.num_encoder_layers=0"),
        ({"data__source_language": ""}, "data.task=causal_lm"),
        ({"model__num_encoder_layers": 0, "data__target_language": "en"}, "data.task=causal_lm"),
        ({"data__task": "causal_lm", "data__source_language": "de"}, "data.task=seq2seq"),
        ({"model__prefix_attention": True}, "decoder-only"),
        ({"data__task": "causal_lm", "model__num_encoder_layers": 0, "model__prefix_attention": True}, "has none"),
        ({"data__options__rate": 1}, "Nothing reads data.options.rate"),
        ({"data__task": f"{OWN}:gives_text"}, "not a list of token ids"),
        ({"data__task": f"{OWN}:gives_few_weights"}, "nor one for each target token"),
        ({"data__task": f"{OWN}:gives_no_source"}, "only a decoder-only model"),
        ({"data__task": f"{OWN}:objective"}, "(record, tokenizer, rng, options)"),
    ],
)
def test_what_cannot_work_is_refused_with_what_would(overrides, words):
    assert words in refusal("prepare", *tiny_flags(**overrides))


def test_plain_text_for_a_decoder_only_model_is_pointed_to_its_task(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(source for source, _ in PAIRS))
    flags = tiny_flags(model__num_encoder_layers=0, data__train=tmp_path / "text.txt", data__vocab_size=330)
    assert "data.task=causal_lm" in refusal("prepare", *flags)
    assert call("prepare", *flags, "--config.data.task=causal_lm").status == 0


def test_the_shipped_decoder_only_recipe_has_multi30ks_text_parameters_and_flops():
    ours, theirs = (resolve(transformer.load_config(name)) for name in ("multi30k:decoder-only", "multi30k"))
    assert dataclasses.replace(ours.data, row_length=64) == theirs.data
    sizes = [plan(config) for config in (ours, theirs)]
    assert sizes[0]["parameters"] == pytest.approx(sizes[1]["parameters"], rel=0.01)
    flops = [size["flops_per_step"] * config.train.steps for size, config in zip(sizes, (ours, theirs), strict=True)]
    assert flops[0] == pytest.approx(flops[1], rel=0.01)
