"""The recipe of Wu et al. (2021), who report 41.02 token BLEU on Multi30k. docs/results.md lists what differs."""

from ml_collections import ConfigDict
from transformer.configs import base

_EPOCH = 62  # Steps.


def get_config() -> ConfigDict:
    config = base.get_config()
    config.model.num_encoder_layers = 4
    config.model.num_decoder_layers = 4
    config.model.d_model = 128
    config.model.d_ff = 256
    config.model.num_heads = 4
    config.model.dropout = 0.3
    config.model.attention_bias = True
    config.model.qkv_gain = 0.5**0.5

    config.data.root = "~/.cache/transformer/multi30k-tokenised"
    config.data.download = "multi30k-tokenised"
    config.data.train = "train"
    config.data.valid = "val"
    config.data.test = "test_2016_flickr"
    config.data.vocab_size = 9709
    config.data.max_length = 56

    config.train.steps = 8000
    config.train.batch_tokens = 130 * 56  # Packed, these hold the text of their 2 × 4,096 padded tokens.
    config.train.log_every = _EPOCH
    config.train.eval_every = _EPOCH
    config.train.evals_per_bleu = 5
    config.train.checkpoint_every = _EPOCH
    config.train.patience = 10

    config.optimizer.learning_rate = 5e-3
    config.optimizer.warmup_steps = 2000
    config.optimizer.epsilon = 1e-8

    config.decode.beam_size = 5
    config.decode.length_penalty = "power"
    config.decode.alpha = 1.0
    config.decode.average_last = 10
    return config
