"""What each method is worth: one change in each trial, on the same tokens and within 1% of the parameters."""

from ml_collections import ConfigDict
from transformer.configs import multi30k

from transformer.config.trials import trial

_BASELINES = ("base", "base-1", "base-2")

# Where a method adds or removes weights, d_ff makes up for it.
_METHODS: dict[str, dict[str, object]] = {
    "rotary": {"model.positions": "rotary"},
    "relative": {"model.positions": "relative"},
    "rms_norm": {"model.norm_type": "rms"},
    "swiglu": {"model.gated": True, "model.activation": "silu", "model.d_ff": 170},
    "grouped_query": {"model.num_kv_heads": 2, "model.d_ff": 340},
    "qk_norm": {"model.qk_norm": True},
    "bpe_dropout": {"data.bpe_dropout": 0.05},
    "no_dropout": {"model.dropout": 0.0},
    "distillation": {"train.teacher": ",".join(f"trial:{name}" for name in _BASELINES)},
}


def get_config() -> ConfigDict:
    config = multi30k.with_sinusoids()
    for seed, name in enumerate(_BASELINES):
        config.sweep.trials += trial(name, {"seed": seed})
    for name, overrides in _METHODS.items():
        config.sweep.trials += trial(name, overrides)
    return config
