"""A toy: a tiny model learns English-German sentences generated from a grammar. It needs no download."""

from ml_collections import ConfigDict
from transformer.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.model.num_encoder_layers = 2
    config.model.num_decoder_layers = 2
    config.model.d_model = 64
    config.model.d_ff = 128
    config.model.num_heads = 4
    config.model.dropout = 0.0
    config.model.norm = "pre"

    config.data.train = "toy:train"
    config.data.valid = "toy:valid"
    config.data.test = "toy:test"
    config.data.vocab_size = 600
    config.data.max_length = 32

    config.train.steps = 600
    config.train.batch_tokens = 1024
    config.train.log_every = 20
    config.train.eval_every = 200
    config.train.checkpoint_every = 200

    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 1e-2
    config.optimizer.schedule = "linear"
    config.optimizer.warmup_steps = 50

    config.decode.stopping = "first"
    config.decode.max_extra_length = None
    config.decode.checkpoint = "best"
    return config
