import dataclasses
import functools

import jax
import numpy as np

from tests.support.configs import tiny
from transformer.data.batch import Example, Examples, Sequences
from transformer.inference.ensemble import Ensemble
from transformer.inference.live import LiveModel
from transformer.model.decoding import prefill
from transformer.model.state import ModelDef
from transformer.sharding.mesh import data_parallel_mesh

EOS = 1

# Every kind of position, norm, activation and attention, and the awkward shapes.
VARIANTS = {
    "paper": {"norm": "post"},
    "biased-plain": {"attention_bias": True, "attention": "plain"},
    "learned-dot-gelu": {"positions": "learned", "attention": "dot", "activation": "gelu"},
    "rotary-additive": {"positions": "rotary", "attention": "additive", "norm": "post"},
    "odd-shapes": {"d_model": 15, "d_k": 6, "d_v": 4},
    "own-attention": {"attention": "tests.support.own_modules:RelativeAttention"},
    "rms-swiglu-grouped": {
        "norm_type": "rms",
        "gated": True,
        "activation": "silu",
        "num_heads": 4,
        "num_kv_heads": 2,
        "qk_norm": True,
        "positions": "rotary",
        "tie": "none",
    },
    "relative-geglu-lora": {
        "positions": "relative",
        "relative_buckets": 4,
        "gated": True,
        "activation": "gelu_exact",
        "tie": "target",
        "lora_rank": 2,
    },
    "published": {
        "positions": "learned",
        "position_offset": 2,
        "tie_positions": False,
        "norm_epsilon": 1e-2,
        "feed_forward_bias": False,
        "scale_embeddings": False,
        "embedding_norm": True,
        "scale_output": True,
        "output_bias": True,
    },
    "own-attention-grouped": {"attention": "tests.support.own_modules:RelativeAttention", "num_kv_heads": 1},
    "decoder-only": {"num_encoder_layers": 0, "positions": "rotary"},
    "prefix-attention": {"num_encoder_layers": 0, "positions": "relative", "prefix_attention": True},
    "experts-window": {"experts": 3, "gated": True, "window": 3},
}


def random_model(vocab_size=11, seed=0, **model):
    """No parameter is left at 0 or 1, where a mistake could hide."""
    config = tiny(**{f"model__{key}": value for key, value in model.items()})
    model_def, rng = ModelDef.of(config, vocab_size), np.random.default_rng(seed)
    shapes = model_def.abstract_parameters(data_parallel_mesh(jax.devices()[:1]))
    return model_def, {
        name: jax.device_put((rng.normal(0, 0.25, array.shape) + name.endswith("scale")).astype(np.float32))
        for name, array in sorted(shapes.items())
    }


def random_pairs(model_def, lengths, seed=0):
    rng = np.random.default_rng(seed)
    sentences = [[[*rng.integers(2, model_def.vocab_size, n - 1).tolist(), EOS] for n in pair] for pair in lengths]
    sources = [source if model_def.config.has_encoder else [] for source, _ in sentences]
    return examples_of(sources, [target for _, target in sentences], EOS)


def examples_of(sources, targets, start):
    return Examples.of(list(map(Example, sources, targets)), start)


def packed(pairs, rows, num_rows, length, has_encoder=None):
    """By default, pairs with a source are laid out for an encoder."""
    has_encoder = pairs.lengths[0, 0] > 0 if has_encoder is None else has_encoder
    return pairs.batch(np.arange(len(rows)), np.array(rows, int), num_rows, (length * int(has_encoder), length))


def one_a_row(pairs, length, has_encoder=None):
    return packed(pairs, range(len(pairs.lengths)), len(pairs.lengths), length, has_encoder)


def weights_of(run):
    return run.live.ensemble.states[0]


def model_def_of(run):
    return ModelDef.of(run.config, run.tokenizer.size, lora_rank=0)


def initial_parameters(model_def):
    return model_def.initial(model_def.graph.parameters)


def with_config(model_def, **changes):
    return dataclasses.replace(model_def, config=dataclasses.replace(model_def.config, **changes))


def in_training(model_def, parameters, key):
    model = model_def.merge(parameters, key)
    model.train()
    return model


def ensemble_of(model_def, *weights):
    return Ensemble.of([(model_def.graph, dict(one)) for one in weights], model_def.max_length)


def with_model(run, model_def, weights):
    config = dataclasses.replace(run.config, model=model_def.config)
    return dataclasses.replace(run, config=config, live=LiveModel(ensemble_of(model_def, weights)))


@functools.partial(jax.jit, static_argnums=0)
def log_probabilities(model_def, parameters, batch):
    """The plain forward pass, with no cache."""
    model = model_def.merge(parameters)
    return jax.nn.log_softmax(model.head(model(batch.source, batch.target)))


def empty_cache(model, source, rows, beams, slots):
    """With the source read, and nothing of the target."""
    _, cache = prefill(model, source, Sequences(*jax.numpy.zeros((3, rows, 0), int)), beams)
    return cache.with_slots(slots)


def decode_step(model, cache, *inputs):
    output, cache = cache.step(model, *inputs)
    return model.head(output), cache
