"""A language model of characters, at the budget of nanoGPT's run for a CPU. Give it one text file as data.train.

The variant `quick` is a far smaller one, which reaches nanoGPT's loss in the least time.
"""

from ml_collections import ConfigDict
from transformer.configs import pretrain

from transformer.config.loading import choose_variant


def get_config(variant: str = "") -> ConfigDict:
    return _quick() if choose_variant(variant, "full", "quick") == "quick" else _recipe()


def _recipe() -> ConfigDict:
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


def _quick() -> ConfigDict:
    config = _recipe()
    config.model.num_decoder_layers = 2
    config.model.d_model = 64
    config.model.d_ff = 192
    config.model.tie = "none"

    config.data.valid, config.data.test = "", config.data.valid  # So that it is scored once, at the end.
    config.train.steps = 380

    config.optimizer.learning_rate = 3e-2
    config.optimizer.warmup_steps = 5
    config.optimizer.beta2 = 0.95
    config.optimizer.weight_decay = 0.03
    return config
