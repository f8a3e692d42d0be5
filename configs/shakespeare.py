"""A language model of characters, at the budget of nanoGPT's run for a CPU. Give it one text file as data.train."""

from ml_collections import ConfigDict
from transformer.configs import pretrain


def get_config() -> ConfigDict:
    config = pretrain.get_config("causal")
    config.model.num_decoder_layers = 4
    config.model.d_model = 128
    config.model.d_ff = 328
    config.model.num_heads = 4
    config.model.window = 64  # So that it can write for longer than it has read.

    config.data.valid = "holdout:10%"
    config.data.vocabulary_type = "char"
    config.data.max_length = 64

    config.train.steps = 2000
    config.train.batch_tokens = 768
    config.train.log_every = 100
    config.train.eval_every = 500
    config.train.checkpoint_every = 500

    config.optimizer.learning_rate = 6e-3
    return config
