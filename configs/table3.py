"""The paper's Table 3. The variant `multi30k` makes the same changes, in proportion, to a small model."""

from ml_collections import ConfigDict
from transformer.configs import base, multi30k

from transformer.config.loading import choose_variant
from transformer.config.trials import trial

_BIG = {"model.d_model": 1024, "model.d_ff": 4096, "model.num_heads": 16, "model.dropout": 0.3, "train.steps": 300_000}
_SMALL_BIG = _BIG | {"model.d_model": 256, "model.d_ff": 512, "model.num_heads": 8, "train.steps": 1950}

# The paper's group, what changes, its value there and on Multi30k, and the paper's perplexity and BLEU.
# d_k and d_v follow d_model / num_heads unless they are named.
_ROWS = [
    ("A", "num_heads", 1, 1, 5.29, 24.9),
    ("A", "num_heads", 4, 2, 5.00, 25.5),
    ("A", "num_heads", 16, 8, 4.91, 25.8),
    ("A", "num_heads", 32, 16, 5.01, 25.4),
    ("B", "d_k", 16, 8, 5.16, 25.1),
    ("B", "d_k", 32, 16, 5.01, 25.4),
    ("C", "layers", 2, 1, 6.11, 23.7),
    ("C", "layers", 4, 3, 5.19, 25.3),
    ("C", "layers", 8, 5, 4.88, 25.5),
    ("C", "d_model", 256, 64, 5.75, 24.5),
    ("C", "d_model", 1024, 256, 4.66, 26.0),
    ("C", "d_ff", 1024, 128, 5.12, 25.4),
    ("C", "d_ff", 4096, 512, 4.75, 26.2),
    ("D", "dropout", 0.0, 0.0, 5.77, 24.6),
    ("D", "dropout", 0.2, 0.2, 4.95, 25.5),
    ("D", "label_smoothing", 0.0, 0.0, 4.67, 25.3),
    ("D", "label_smoothing", 0.2, 0.2, 5.47, 25.7),
    ("E", "positions", "learned", "learned", 4.92, 25.7),
]
_KEYS = {
    "layers": ["model.num_encoder_layers", "model.num_decoder_layers"],
    "label_smoothing": ["train.label_smoothing"],
}


def get_config(variant: str = "") -> ConfigDict:
    is_small = choose_variant(variant, "wmt14", "multi30k") == "multi30k"
    config = _small_base() if is_small else base.get_config()

    # Section 6.2: the development set, with no checkpoint averaging.
    config.decode.checkpoint = "last"
    config.sweep.metric = "paper_bleu"

    def published(perplexity: float, bleu: float) -> dict[str, float]:
        return {} if is_small else {"perplexity": perplexity, "bleu": bleu}

    config.sweep.trials = trial("base", {}, published(4.92, 25.8))
    for group, name, paper_value, small_value, *figures in _ROWS:
        value = small_value if is_small else paper_value
        overrides = dict.fromkeys(_KEYS.get(name, [f"model.{name}"]), value)
        config.sweep.trials += trial(f"{group}-{name}={value}", overrides, published(*figures))
    config.sweep.trials += trial("big", _SMALL_BIG if is_small else _BIG, published(4.33, 26.4))
    return config


def _small_base() -> ConfigDict:
    """A Multi30k model with stacks of equal depth, as in the paper, and a short run."""
    config = multi30k.with_sinusoids()
    config.model.num_encoder_layers = 4
    config.model.num_decoder_layers = 4

    config.train.steps = 650
    config.train.eval_every = 130
    config.train.checkpoint_every = 130

    config.optimizer.learning_rate = 6e-3
    config.optimizer.warmup_steps = 100
    config.optimizer.weight_decay = 0.1
    return config
