import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import transformer
from tests.support import equations
from tests.support.configs import tiny
from tests.support.models import (
    VARIANTS,
    decode_step,
    empty_cache,
    in_training,
    initial_parameters,
    log_probabilities,
    one_a_row,
    packed,
    random_model,
    random_pairs,
    with_config,
)
from transformer.config.resolving import resolve
from transformer.config.trials import expand
from transformer.model.attention import AdditiveAttention, DotProductAttention
from transformer.model.lora import without_lora
from transformer.model.positions import rotate, sinusoids
from transformer.model.state import ModelDef

LENGTHS = [(3, 5), (6, 2), (2, 4)]
OWN_LAYERS = {
    "encoder_layer": "tests.support.own_modules:GatedEncoderLayer",
    "decoder_layer": "tests.support.own_modules:ParallelDecoderLayer",
}


SLOW = (
    "biased-plain",
    "learned-dot-gelu",
    "odd-shapes",
    "own-attention",
    "rotary-additive",
    "own-attention-grouped",
    "published",
)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(one, id=name, marks=pytest.mark.slow if name in SLOW else ())
        for name, one in (VARIANTS | {"own-layers": OWN_LAYERS}).items()
    ],
)
def case(request):
    model_def, parameters = random_model(num_decoder_layers=2, **request.param)
    pairs = random_pairs(model_def, LENGTHS)
    return model_def, parameters, pairs, np.asarray(log_probabilities(model_def, parameters, one_a_row(pairs, 12)))


def count_parameters(name):
    return parameters_of(resolve(transformer.load_config(name)))


def parameters_of(config):
    shapes = jax.eval_shape(lambda: initial_parameters(ModelDef.of(config, config.data.vocab_size)))
    return sum(array.size for array in shapes.values())


# The last is torch.nn.Transformer(128, 4, 4, 4, 256) without its two final norms, and 9,709 embeddings.
@pytest.mark.parametrize(
    ("name", "count"), [("base", 63_045_632), ("big", 214_171_648), ("multi30k_reference", 2_567_808)]
)
def test_parameter_counts(name, count):
    assert count_parameters(name) == count


@pytest.mark.parametrize(
    ("name", "budget"), [("multi30k", 2_300_000), ("multi30k:decoder-only", 2_283_128), ("multi30k:record", 3_000_000)]
)
def test_a_multi30k_recipe_is_within_its_budget_of_parameters(name, budget):
    assert count_parameters(name) <= budget


@pytest.mark.slow
def test_each_method_has_the_baselines_slots_and_within_a_hundredth_its_parameters():
    sizes = []
    for one in expand(transformer.load_config("methods")):
        config = resolve(one.config)
        sizes.append((config.padded_tokens * config.train.steps, parameters_of(config)))
    assert {slots for slots, _ in sizes} == {3_993_600}
    assert all(count == pytest.approx(sizes[0][1], rel=0.01) for _, count in sizes)


def test_the_gain_narrows_xaviers_range_for_queries_keys_and_values_alone():
    parameters = initial_parameters(ModelDef.of(tiny(model__d_model=64, model__qkv_gain=0.5), 11))
    for name, kernel in ((name, array) for name, array in parameters.items() if name.endswith(".kernel")):
        gain = 0.5 if name.split(".")[-2] in ("query", "key", "value") else 1
        assert np.abs(kernel).max() == pytest.approx(gain * math.sqrt(6 / sum(kernel.shape)), rel=0.01), name


def test_packed_rows_equal_the_sentences_alone(case):
    model_def, parameters, pairs, alone = case
    together = packed(pairs, [0, 0, 0], 3, 12)
    expected = np.concatenate([alone[row, :length] for row, (_, length) in enumerate(LENGTHS)])
    np.testing.assert_allclose(log_probabilities(model_def, parameters, together)[0, :11], expected, atol=2e-5)


def test_no_output_depends_on_padding_or_on_a_later_token(case):
    model_def, parameters, pairs, alone = case
    batch = one_a_row(pairs, 12)
    is_untouched = (batch.target.segments > 0) & (batch.target.positions < 3)
    target = batch.target._replace(tokens=np.where(is_untouched, batch.target.tokens, (batch.target.tokens + 1) % 11))
    source = batch.source and batch.source._replace(tokens=np.where(batch.source.segments, batch.source.tokens, 7))
    changed = np.asarray(log_probabilities(model_def, parameters, batch._replace(source=source, target=target)))
    np.testing.assert_array_equal(changed[is_untouched], alone[is_untouched])
    assert not np.allclose(changed[0, 3], alone[0, 3])


def test_cached_decoding_equals_the_full_pass_while_beams_change_places(case):
    model_def, parameters, pairs, alone = case
    batch = one_a_row(pairs, 12)

    @jax.jit
    def cached(parameters, batch):
        # Five steps of two beams fit in seven slots only if those of abandoned hypotheses are used again.
        start = empty_cache(model_def.merge(parameters), batch.source, 3, 2, 7)

        def advance(state, position):
            # The true sentence hops between the two beams, and a wrong token takes the other.
            is_true = jnp.arange(2) == position % 2
            tokens = jnp.where(is_true, batch.target.tokens[:, position, None], 4)
            parents, positions = jnp.full((3, 2), (position + 1) % 2), jnp.full(3, position)
            output, state = decode_step(model_def.merge(parameters), state, tokens, parents, positions)
            return state, jax.nn.log_softmax(output[:, position % 2])

        return jax.lax.scan(advance, start, jnp.arange(5))[1].swapaxes(0, 1)

    is_real = batch.target.segments[:, :5] > 0
    np.testing.assert_allclose(cached(parameters, batch)[is_real], alone[:, :5][is_real], atol=2e-5)


@pytest.mark.parametrize(
    "model",
    [
        {"norm_type": "rms", "gated": True, "activation": "silu"},
        {"gated": True, "activation": "gelu", "norm": "post"},
        {"activation": "gelu_exact", "num_heads": 4, "num_kv_heads": 2},
        {"num_heads": 4, "num_kv_heads": 2, "attention": "plain"},
        {"positions": "relative", "relative_buckets": 8, "relative_distance": 9},
        {"positions": "relative", "attention": "plain"},
        {"tie": "target", "qk_norm": True},
        {"tie": "inputs"},
        {"tie": "none", "lora_rank": 2},
        {"experts": 4, "gated": True, "window": 3},
    ],
    ids=str,
)
def test_a_variant_equals_its_equation(model):
    model_def, parameters = random_model(**model)
    batch = one_a_row(random_pairs(model_def, [(12, 12), (6, 2)]), 12)
    expected = jax.jit(lambda weights: equations.Model(model_def.config, weights).logits(batch))(parameters)
    is_real = batch.target.segments > 0
    ours = log_probabilities(model_def, parameters, batch)
    np.testing.assert_allclose(ours[is_real], jax.nn.log_softmax(expected)[is_real], atol=3e-5)


def test_shared_heads_make_a_smaller_cache():
    def cached_values(**model):
        model_def, parameters = random_model(num_heads=4, **model)
        source = one_a_row(random_pairs(model_def, LENGTHS), 12).source
        cache = jax.eval_shape(lambda source: empty_cache(model_def.merge(parameters), source, 3, 2, 7), source)
        return sum(array.size for array in jax.tree.leaves((cache.of_source, cache.of_target)))

    assert cached_values() == 4 * cached_values(num_kv_heads=1) == 3 * (12 + 7) * 2 * 16


def test_merged_lora_is_the_same_function():
    model_def, parameters = random_model(lora_rank=2, gated=True)
    batch = one_a_row(random_pairs(model_def, LENGTHS), 12)
    merged = log_probabilities(with_config(model_def, lora_rank=0), without_lora(parameters), batch)
    np.testing.assert_allclose(merged, log_probabilities(model_def, parameters, batch), atol=2e-5)


@pytest.mark.parametrize("depth", [8, 7, 1])
def test_sinusoids_are_the_papers(depth):
    expected = [
        [(math.sin, math.cos)[d % 2](p / 10000 ** (d // 2 * 2 / depth)) for d in range(depth)] for p in range(50)
    ]
    np.testing.assert_allclose(sinusoids(jnp.arange(50), depth), expected, atol=1e-5)


def test_rotary_scores_depend_only_on_distance():
    q, k = jax.random.normal(jax.random.key(0), (2, 1, 1, 1, 8))

    def score(query_position, key_position):
        return float(
            jnp.vdot(
                rotate(q, jnp.array([[query_position]]), tiny().model),
                rotate(k, jnp.array([[key_position]]), tiny().model),
            )
        )

    assert score(5, 2) == pytest.approx(score(40, 37), abs=1e-4)
    assert score(3, 3) == pytest.approx(float(jnp.vdot(q, k)), abs=1e-5)
    assert score(5, 2) != pytest.approx(score(2, 5), abs=1e-2)


@pytest.mark.parametrize("kind", ["dot", "additive"])
def test_other_scores_follow_their_equations(kind):
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 2, 4, 8))
    ones, positions = jnp.ones((1, 4), int), jnp.arange(4)[None]
    module = DotProductAttention if kind == "dot" else AdditiveAttention
    attention = module(tiny(model__attention=kind).model, rngs=nnx.Rngs(0))
    output, _ = attention(q, k, v, transformer.Mask(ones, ones, positions, positions), positions, positions)
    for head, query in [(0, 1), (1, 3)]:
        one, keys = q[0, head, query], k[0, head]
        scores = keys @ one if kind == "dot" else np.tanh(keys + one) @ attention.w[head]
        np.testing.assert_allclose(output[0, head, query], jax.nn.softmax(scores) @ v[0, head], atol=1e-5)


@pytest.mark.parametrize("rates", [{"dropout": 0.3}, {"dropout": 0, "attention_dropout": 0.3}])
def test_dropout_follows_the_key(rates):
    model_def, parameters = random_model(**rates)
    batch = one_a_row(random_pairs(model_def, LENGTHS), 12)
    forward = jax.jit(lambda key, batch: in_training(model_def, parameters, key)(batch.source, batch.target))
    first, again, second = (forward(jax.random.key(seed), batch) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, second, atol=1e-2)


def test_token_dropout_leaves_a_token_whole_or_only_its_position():
    model_def, parameters = random_model(dropout=0, token_dropout=0.25)
    tokens, positions = jax.random.randint(jax.random.key(0), (2, 200, 20), 0, 11)
    text = transformer.Sequences(tokens, positions, jnp.ones_like(tokens))
    embed = jax.jit(
        lambda key: (model_def.merge(parameters) if key is None else in_training(model_def, parameters, key)).embedding(
            text, "target"
        )
    )
    whole = np.asarray(parameters["embedding.table"])[tokens] * 4 + sinusoids(positions, 16)
    np.testing.assert_allclose(embed(None), whole, atol=1e-5)
    is_whole, is_dropped = (
        np.isclose(embed(jax.random.key(0)), expected, atol=1e-5).all(-1)
        for expected in (whole, sinusoids(positions, 16))
    )
    assert (is_whole != is_dropped).all()
    assert is_dropped.mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.slow
def test_bfloat16_computes_in_bfloat16_and_stays_close():
    model_def, parameters = random_model()
    batch, low = one_a_row(random_pairs(model_def, LENGTHS), 12), with_config(model_def, dtype="bfloat16")
    assert jax.eval_shape(lambda b: low.merge(parameters)(b.source, b.target), batch).dtype == jnp.bfloat16
    assert {array.dtype for array in jax.eval_shape(lambda: initial_parameters(low)).values()} == {np.dtype("float32")}
    np.testing.assert_allclose(*(log_probabilities(one, parameters, batch) for one in (low, model_def)), atol=0.15)


@pytest.mark.parametrize(("name", "message"), [("nowhere:Thing", "PYTHONPATH"), ("math:pi", "flax.nnx.Module")])
def test_own_code_that_is_missing_is_named(name, message):
    with pytest.raises(transformer.UserError, match=message):
        random_model(attention=name)
