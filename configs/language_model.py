"""A small decoder-only model of Multi30k's English."""

from ml_collections import ConfigDict
from transformer.configs import multi30k


def get_config() -> ConfigDict:
    config = multi30k.with_sinusoids()
    config.model.num_encoder_layers = 0
    config.model.num_decoder_layers = 4
    config.model.positions = "rotary"

    config.data.task = None  # causal_lm, unless a source language is named.
    config.data.source_language = ""
    config.data.target_language = "en"
    config.data.documents = "line"
    config.data.vocab_size = 4000

    config.train.steps = 800
    config.train.label_smoothing = 0.0
    config.train.eval_every = 200

    config.decode.strategy = "sample"
    config.decode.stopping = "exact"
    return config
