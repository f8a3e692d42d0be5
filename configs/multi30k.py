"""A small model that learns Multi30k's captions in minutes on a CPU. Variants: en-de (the default), en-fr, and these.

`decoder-only` has the same parameters and arithmetic with no encoder, and reads each source as a prompt.
`record` is our best single run for at most 3M parameters, on the tokenised English-German text.
`m2m100` has that family's shape, so that it can be exported to Transformers.
`multilingual` translates into German and French, on twice the tokens.
`robust` also learns capitals, and to copy numbers, placeholders, addresses and emoji.
"""

from ml_collections import ConfigDict
from transformer.configs import base

from transformer.config.loading import choose_variant


def get_config(variant: str = "") -> ConfigDict:
    variants = {
        "en-de": _recipe,
        "en-fr": lambda: _recipe("en-fr"),
        "decoder-only": _decoder_only,
        "record": _record,
        "m2m100": _m2m100,
        "multilingual": _multilingual,
        "robust": _robust,
    }
    return variants[choose_variant(variant, *variants)]()


def _recipe(direction: str = "en-de") -> ConfigDict:
    config = base.get_config(direction)
    config.model.num_encoder_layers = 6
    config.model.num_decoder_layers = 3
    config.model.d_model = 128
    config.model.d_ff = 312
    config.model.num_heads = 4
    config.model.norm = "pre"
    config.model.positions = "rotary"

    config.data.root = "~/.cache/transformer/multi30k"
    config.data.download = "multi30k"
    config.data.train = "train"
    config.data.valid = "val"
    config.data.test = "test_2016_flickr"
    config.data.vocab_size = 6000
    config.data.max_length = None  # Fitted to the text. For Multi30k it is 64.

    config.train.steps = 1950
    config.train.batch_tokens = 2048
    config.train.log_every = 25
    config.train.eval_every = 650
    config.train.checkpoint_every = 100

    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 8e-3
    config.optimizer.schedule = "linear"
    config.optimizer.warmup_steps = 150
    config.optimizer.weight_decay = 0.35

    config.decode.alpha = 1.0
    config.decode.stopping = "first"
    config.decode.max_extra_length = None
    config.decode.checkpoint = "best"
    return config


def with_sinusoids() -> ConfigDict:
    """The paper's positions, narrower feed-forward layers and less weight decay. Several configs start from this."""
    config = _recipe()
    config.model.positions = "sinusoidal"
    config.model.d_ff = 256
    config.optimizer.weight_decay = 0.2
    return config


def _decoder_only() -> ConfigDict:
    config = _recipe()
    config.model.num_encoder_layers = 0
    config.model.num_decoder_layers = 10
    config.model.d_ff = 330
    config.model.prefix_attention = True

    config.data.row_length = 96
    config.train.batch_tokens = 21 * 96
    return config


def _record() -> ConfigDict:
    config = with_sinusoids()
    config.model.positions = "rotary"
    config.model.d_model = 160
    config.model.num_heads = 5
    config.model.token_dropout = 0.1

    config.data.root = "~/.cache/transformer/multi30k-tokenised"
    config.data.download = "multi30k-tokenised"
    config.data.max_length = 48

    config.train.steps = 5220
    config.train.batch_tokens = 64 * 48
    config.train.microbatches = 4
    config.train.r_drop = 2.0
    config.train.eval_every = 580
    config.train.checkpoint_every = 290

    config.decode.beam_size = 5
    config.decode.stopping = "exact"
    config.decode.length_penalty = "power"
    config.decode.checkpoint = "last"
    return config


def _m2m100() -> ConfigDict:
    config = with_sinusoids()
    config.model.attention_bias = True
    config.model.norm_epsilon = 1e-5
    config.model.positions = "fairseq"
    config.model.position_offset = 1  # Theirs start after the padding token's id.

    config.decode.length_penalty = "power"
    return config


def _multilingual() -> ConfigDict:
    config = with_sinusoids()
    config.data.directions = "en-de,en-fr"
    config.data.vocab_size = 8000
    config.train.steps *= 2
    config.train.eval_every *= 2
    return config


def _robust() -> ConfigDict:
    config = with_sinusoids()
    config.data.case_noise = 0.15
    config.data.copy_noise = 0.4
    return config
