"""Fine-tunes an imported T5 to summarise. Give it train.init_from=WORKDIR and data.train."""

from ml_collections import ConfigDict
from transformer.configs import finetune


def get_config() -> ConfigDict:
    config = finetune.get_config()
    config.data.source_language = "article"
    config.data.target_language = "summary"
    config.data.source_prefix = "summarize: "
    config.data.valid = "holdout:200"
    config.data.max_length = 512
    config.data.target_max_length = 64
    config.data.truncate = True

    config.train.batch_tokens = 4096
    config.train.metrics = "rouge"
    config.train.best_by = "rougeL"
    config.sweep.metric = "rougeL"

    # T5's own settings are for news summaries of at least 30 tokens.
    config.decode.beam_size = 4
    config.decode.alpha = 1.0
    config.decode.min_tokens = 0
    config.decode.max_tokens = 0
    config.decode.no_repeat_ngram = 3
    return config
