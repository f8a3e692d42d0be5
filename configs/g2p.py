"""Spells a word in phonemes, a character at a time. Give it data.train: a word and its phonemes on each line."""

from ml_collections import ConfigDict
from transformer.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.model.num_encoder_layers = 3
    config.model.num_decoder_layers = 2
    config.model.d_model = 128
    config.model.d_ff = 384
    config.model.num_heads = 4
    config.model.dropout = 0.2
    config.model.norm = "pre"

    config.data.train = ""
    config.data.valid = "holdout:200"
    config.data.test = ""
    config.data.source_language = "source"
    config.data.target_language = "target"
    config.data.vocabulary_type = "char"
    config.data.max_length = None

    config.train.steps = 1500
    config.train.batch_tokens = 1024
    config.train.metrics = "exact_match,wer"
    config.train.best_by = "exact_match"
    config.train.log_every = 50
    config.train.eval_every = 250
    config.train.checkpoint_every = 250
    config.sweep.metric = "exact_match"

    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 5e-3
    config.optimizer.schedule = "linear"
    config.optimizer.warmup_steps = 100
    config.optimizer.weight_decay = 0.2

    config.decode.max_extra_length = None
    config.decode.stopping = "exact"  # The quick rule costs it two points.
    config.decode.checkpoint = "best"
    return config
