"""Adapts a trained run to new text. Give it train.init_from=WORKDIR[@CHECKPOINT] and data.train.

The variants dpo and cpo train on preferences, and minimum_risk and grpo on a train.reward, by default chrF.
"""

from ml_collections import ConfigDict
from transformer.configs import base

from transformer.config.fields import Trait, dotted_keys
from transformer.config.loading import choose_variant, override
from transformer.config.schema import OBJECTIVES, OF_PREFERENCES, Config


def get_config(variant: str = "") -> ConfigDict:
    config = base.get_config()

    # What is unset comes from the run that train.init_from names. The task follows from whether there is a source.
    override(config, dict.fromkeys([*dotted_keys(Config, Trait.INHERITED), "data.task"]))
    config.model.options = {}

    config.data.row_ratio = None  # Fitted to the text.
    config.data.train = ""
    config.data.valid = "holdout:500"
    config.data.test = ""

    config.train.steps = 600
    config.train.batch_tokens = 2048
    config.train.log_every = 25
    config.train.eval_every = 100
    config.train.checkpoint_every = 100
    config.train.patience = 3

    config.optimizer.learning_rate = 5e-4
    config.optimizer.schedule = "linear"
    config.optimizer.warmup_steps = 50
    config.optimizer.clip_norm = 1.0

    config.decode.checkpoint = "best"  # The parent's may name weights that this run will not have.

    if (objective := choose_variant(variant, "cross_entropy", *OBJECTIVES)) in OBJECTIVES:
        config.train.objective = objective
        config.train.label_smoothing = 0.0
        config.optimizer.learning_rate = 5e-5
        config.optimizer.warmup_steps = 10
        if objective not in OF_PREFERENCES:
            config.train.reward = "chrf"
            config.train.microbatches = 4  # The last one of a step is partly empty, so small ones waste less.
    return config
