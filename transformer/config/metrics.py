"""The metrics' names. A researcher's is module:name, and is better when it is higher."""

from transformer.config.fields import Choice, listed
from transformer.errors import UserError
from transformer.plugins import LEARNED_METRICS

TITLES = {
    "bleu": "BLEU",
    "paper_bleu": "paper BLEU",
    "token_bleu": "token BLEU",
    "chrf": "chrF",
    "chrf++": "chrF++",
    "ter": "TER",
    "exact_match": "exact match",
    "wer": "WER",
    "cer": "CER",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "rougeLsum": "ROUGE-Lsum",
}
LEVEL = 0.05  # Of significance.
USUAL = ("bleu", "chrf", "paper_bleu", "token_bleu")
ROUGE = ("rouge1", "rouge2", "rougeL", "rougeLsum")
OF_THE_LOSS = ("loss", "perplexity", "bits_per_byte")  # These need no translations.
REWARD = "reward"  # The mean train.reward of samples.


class Metrics(Choice):
    """A metric, or one of these other names."""

    def settle(self, value: str, key: str) -> str:
        kind, _, model = value.partition(":")
        if value.lower() in self.names or kind.lower() not in LEARNED_METRICS:
            return Choice((*self.names, *TITLES)).settle(value, key)
        if not model.strip():
            raise UserError(
                f"{key} has {value!r}, which needs a model, as in bertscore:FacebookAI/xlm-roberta-base or "
                "comet:Unbabel/wmt22-comet-da."
            )
        return f"{kind.lower()}:{model.strip()}"


def metric_names(value: str, key: str, also: tuple[str, ...] = ()) -> list[str]:
    """Of a list with commas, in which `rouge` is ROUGE-1, ROUGE-2 and ROUGE-L."""
    groups = (ROUGE[:3] if name.lower() == "rouge" else [Metrics(also).settle(name, key)] for name in listed(value))
    return list(dict.fromkeys(name for group in groups for name in group))


def is_learned(metric: str) -> bool:
    return metric.partition(":")[0] in LEARNED_METRICS


def key_of(metric: str) -> str:
    """Its name among scores. A learned metric's model is in its signature."""
    return metric.partition(":")[0] if is_learned(metric) else metric


def title_of(metric: str) -> str:
    return (TITLES | LEARNED_METRICS).get(key_of(metric), metric)


def is_better_low(metric: str) -> bool:
    return metric in (*OF_THE_LOSS, "ter", "wer", "cer")
