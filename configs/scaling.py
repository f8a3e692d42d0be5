"""What is today's block worth over the paper's? Give it data.train, and read it with `compare --scaling`.

The variant `mup` asks instead whether the best learning rate stays the same as the model widens.
"""

from ml_collections import ConfigDict
from transformer.configs import pretrain

from transformer.config.loading import choose_variant
from transformer.config.trials import Change, grid, trial, zipped

PAPER = {
    "model.positions": "sinusoidal",
    "model.norm_type": "layer",
    "model.activation": "relu",
    "model.gated": False,
    "model.feed_forward_bias": True,
}
# For each budget, in TFLOPs. A larger one suits a wider model.
WIDTHS = {0.5: (24, 40, 64), 1: (24, 40, 64), 2: (40, 64, 96), 4: (40, 64, 96)}


def get_config(variant: str = "") -> ConfigDict:
    config = pretrain.get_config("causal")
    config.model.num_decoder_layers = 3
    config.model.qk_norm = False

    config.data.vocab_size = 1024  # So that the layers do most of the arithmetic.
    config.data.max_length = 128

    config.train.batch_tokens = 1024
    config.train.log_every = 100
    config.train.eval_every = 1_000_000  # Only at the end.
    config.train.checkpoint_every = 2000
    config.optimizer.warmup_steps = 30
    config.sweep.metric = "loss"
    if choose_variant(variant, "blocks", "mup") == "mup":
        config.model.parametrization, config.model.base_width, config.train.steps = "mup", 32, 300
        widths = zipped({"model.d_model": [32, 64, 128], "model.d_ff": [88, 176, 352]})
        config.sweep.trials = grid(widths, {"optimizer.learning_rate": [8e-3, 1.6e-2, 3.2e-2, 6.4e-2]})
    else:
        config.sweep.trials = _blocks()
    return config


def _blocks() -> list[Change]:
    def models(widths: tuple[int, ...]) -> list[Change]:
        # A gated network has three matrices, so it is two thirds as wide.
        return [
            one
            for name, block, widening in [("paper", PAPER, 4), ("today", {}, 8 / 3)]
            for width in widths
            for one in trial(
                f"{name},d_model={width}", block | {"model.d_model": width, "model.d_ff": round(widening * width)}
            )
        ]

    rates = {"optimizer.learning_rate": [8e-3, 1.6e-2, 3.2e-2]}
    return [
        one
        for flops, widths in WIDTHS.items()
        for one in grid(trial(f"flops={flops}e12", {"train.flops": flops * 1e12}), models(widths), rates)
    ]
