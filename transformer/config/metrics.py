"""The metrics' names. A researcher's is module:name, and is better when it is higher."""

from transformer.config.fields import Choice, listed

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
ONE_METRIC = Choice(tuple(TITLES))
OF_THE_LOSS = ("loss", "perplexity", "bits_per_byte")  # These need no translations.


def metric_names(value: str, key: str, also: tuple[str, ...] = ()) -> list[str]:
    """Of a list with commas, in which `rouge` is ROUGE-1, ROUGE-2 and ROUGE-L."""
    choice = Choice((*ONE_METRIC.names, *also))
    groups = (ROUGE[:3] if name.lower() == "rouge" else [choice.settle(name, key)] for name in listed(value))
    return list(dict.fromkeys(name for group in groups for name in group))


def is_better_low(metric: str) -> bool:
    return metric in (*OF_THE_LOSS, "ter", "wer", "cer")
