"""Pre-trains a small model on running text. Give it data.train.

Variants: causal (decoder-only, the default), span (an encoder-decoder, as T5) and masked (encoder-only, as BERT).
"""

from ml_collections import ConfigDict
from transformer.configs import base

from transformer.config.loading import choose_variant


def get_config(variant: str = "") -> ConfigDict:
    config = base.get_config()
    config.model.num_encoder_layers, config.model.num_decoder_layers, config.decode.strategy = {
        "causal": (0, 6, "sample"),
        "span": (4, 2, "beam"),
        "masked": (6, 0, "beam"),
    }[choose_variant(variant, "causal", "span", "masked")]
    config.model.d_model = 192
    config.model.d_ff = 512
    config.model.num_heads = 4
    config.model.dropout = 0.0
    config.model.norm = "pre"
    config.model.norm_type = "rms"
    config.model.positions = "rotary"
    config.model.activation = "silu"
    config.model.gated = True
    config.model.feed_forward_bias = False
    config.model.qk_norm = True

    config.data.task = None  # It follows from the architecture.
    config.data.train = ""
    config.data.valid = "holdout:1000"
    config.data.test = ""
    config.data.source_language = ""
    config.data.target_language = "en"
    config.data.vocab_size = 8192
    config.data.max_length = 256

    config.train.steps = 3000
    config.train.batch_tokens = 4096
    config.train.label_smoothing = 0.0
    config.train.log_every = 25
    config.train.eval_every = 500
    config.train.checkpoint_every = 500

    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 4e-3
    config.optimizer.schedule = "linear"
    config.optimizer.warmup_steps = 100
    config.optimizer.weight_decay = 0.1
    config.optimizer.clip_norm = 1.0

    config.decode.max_extra_length = None
    config.decode.checkpoint = "last"
    return config
