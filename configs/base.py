"""The paper's base model on WMT14. Variants: en-de (the default) and en-fr."""

from ml_collections import ConfigDict

from transformer.config.loading import blank_config, choose_variant


def get_config(variant: str = "") -> ConfigDict:
    target = choose_variant(variant, "en-de", "en-fr").removeprefix("en-")
    config = blank_config()

    # Section 3. d_k and d_v stay unset, which means d_model / num_heads.
    config.model.num_encoder_layers = 6
    config.model.num_decoder_layers = 6
    config.model.d_model = 512
    config.model.d_ff = 2048
    config.model.num_heads = 8
    config.model.dropout = 0.1
    config.model.norm = "post"
    config.model.positions = "sinusoidal"
    config.model.activation = "relu"
    config.model.attention = "scaled_dot"

    # Section 5.1. The validation split is newstest2013 and the test split newstest2014.
    config.data.train = f"tfds:wmt14_translate/{target}-en:train"
    config.data.valid = f"tfds:wmt14_translate/{target}-en:validation"
    config.data.test = f"tfds:wmt14_translate/{target}-en:test"
    config.data.source_language = "en"
    config.data.target_language = target
    config.data.vocab_size = {"de": 37_000, "fr": 32_000}[target]
    config.data.max_length = 256

    config.train.steps = 100_000
    config.train.batch_tokens = 25_000
    config.train.label_smoothing = 0.1
    config.train.fused_attention = True
    config.train.log_every = 100
    config.train.eval_every = 1500
    config.train.checkpoint_every = 1500  # Ten minutes on the paper's eight P100s.

    # Section 5.3. The peak rate stays unset, which means (d_model * warmup_steps) ** -0.5.
    config.optimizer.name = "adam"
    config.optimizer.schedule = "inverse_sqrt"
    config.optimizer.warmup_steps = 4000
    config.optimizer.beta1 = 0.9
    config.optimizer.beta2 = 0.98
    config.optimizer.epsilon = 1e-9

    # Section 6.1.
    config.decode.strategy = "beam"
    config.decode.beam_size = 4
    config.decode.alpha = 0.6
    config.decode.length_penalty = "gnmt"
    config.decode.max_extra_length = 50
    config.decode.checkpoint = "average"
    config.decode.average_last = 5
    return config
