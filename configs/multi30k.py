"""A small model that learns Multi30k's captions in minutes on a CPU. Variants: en-de (the default) and en-fr."""

from ml_collections import ConfigDict
from transformer.configs import base


def get_config(variant: str = "") -> ConfigDict:
    config = base.get_config(variant)
    config.model.num_encoder_layers = 4
    config.model.num_decoder_layers = 4
    config.model.d_model = 128
    config.model.d_ff = 256
    config.model.num_heads = 4
    config.model.norm = "pre"

    config.data.root = "~/.cache/transformer/multi30k"
    config.data.download = "multi30k"
    config.data.train = "train"
    config.data.valid = "val"
    config.data.test = "test_2016_flickr"
    config.data.vocab_size = 6000
    config.data.max_length = 64

    config.train.steps = 1950
    config.train.batch_tokens = 2048
    config.train.log_every = 25
    config.train.eval_every = 650
    config.train.checkpoint_every = 100

    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 6e-3
    config.optimizer.schedule = "linear"
    config.optimizer.warmup_steps = 100
    config.optimizer.weight_decay = 0.1

    config.decode.alpha = 1.0
    config.decode.checkpoint = "best"
    return config
