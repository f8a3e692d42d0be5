"""Results on standard output."""

import json
from typing import Any

from transformer.evaluation.subsets import subsets_of

# In this order, so that the last line is the headline.
_LABELS = {
    "sentences": "sentences",
    "documents": "documents",
    "tokens": "tokens",
    "loss": "loss of a token, in nats",
    "perplexity": "perplexity of a token",
    "bits_per_byte": "bits per byte",
    "chrf": "chrF",
    "chrf++": "chrF++",
    "ter": "TER (lower is better)",
    "token_bleu": "token_bleu (no tokenisation)",
    "paper_bleu": "paper_bleu (as the paper scores)",
    "signature": "sacreBLEU signature",
    "bleu": "BLEU",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "rougeLsum": "ROUGE-Lsum",
    "cer": "CER (lower is better)",
    "wer": "WER (lower is better)",
    "exact_match": "exact_match",
    "bertscore": "BERTScore",
    "comet": "COMET",
    "reward": "reward of a sample",
}
_LEFT_OUT = {
    "unknown_sentences": "the vocabulary cannot spell",
    "long_sentences": "the model has too few positions for",
}


def print_json(value: Any) -> None:
    print(json_line(value))


def json_line(value: Any) -> str:
    """Readable, but with no character that any reader would take for the end of the line."""
    line = json.dumps(value, ensure_ascii=False)
    return line.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")


def print_scores(scores: dict[str, Any], as_json: bool = False) -> None:
    labels = _LABELS | {key: key for key in scores if ":" in key}
    del labels["sentences" if "documents" in scores else "loss"]
    if as_json:
        print_json(scores)
        return
    subsets = dict(subsets_of(scores))
    for name, subset in (subsets or {"": scores}).items():
        if "directions" not in subset:
            _print_what_is_left_out(subset, name)
    if subsets:
        _print_side_by_side(subsets if "sets" in scores else subsets | {"": scores}, labels)
    else:
        print(*(f"{label:<32}  {_shown(scores, key)}" for key, label in labels.items() if key in scores), sep="\n")


def _print_what_is_left_out(scores: dict[str, Any], subset: str) -> None:
    if count := scores.get("unknown_tokens"):
        print(
            f"The loss leaves out the tokens{subset and f' of {subset}'} that the vocabulary cannot spell: {count:,}."
        )
    for key, cause in _LEFT_OUT.items():
        if count := scores.get(key):
            targets = f"{count:,} target{'s' * (count > 1)}{subset and f' of {subset}'}"
            print(f"The perplexity leaves out {targets} that {cause}.")


def _print_side_by_side(subsets: dict[str, dict[str, Any]], labels: dict[str, str]) -> None:
    """A row for each set and direction."""
    from transformer.experiments.tables import as_text

    keys = [key for key in labels if key != "signature" and any(key in subset for subset in subsets.values())]
    rows = [["set", *(labels[key].replace(" per ", "/").partition(" ")[0] for key in keys)]]
    for name, subset in subsets.items():
        rows.append(
            [f"{name} mean".strip() if "directions" in subset else name, *(_shown(subset, key) for key in keys)]
        )
    print(as_text(rows))
    for signature in dict.fromkeys(subset["signature"] for subset in subsets.values() if "signature" in subset):
        print(f"{labels['signature']}: {signature}")


def _shown(scores: dict[str, Any], key: str) -> str:
    if scores.get(key) is None:
        return "-"
    precision = ".4g" if ":" in key else ".4f" if key in ("loss", "bits_per_byte") else ".2f"
    return format(scores[key], precision) if isinstance(scores[key], float) else str(scores[key])
