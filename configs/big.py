"""The paper's big model on WMT14. Variants: en-de (the default) and en-fr."""

from ml_collections import ConfigDict
from transformer.configs import base


def get_config(variant: str = "") -> ConfigDict:
    config = base.get_config(variant)
    config.model.d_model = 1024
    config.model.d_ff = 4096
    config.model.num_heads = 16
    config.model.dropout = 0.1 if variant == "en-fr" else 0.3
    config.train.steps = 300_000
    config.train.checkpoint_every = 600  # Ten minutes on the paper's eight P100s.
    config.decode.average_last = 20
    return config
