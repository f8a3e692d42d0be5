"""Results on standard output."""

import json
from typing import Any

_LABELS = {
    "sentences": "sentences",
    "perplexity": "perplexity of a piece",
    "chrf": "chrF",
    "token_bleu": "token_bleu (no tokenisation)",
    "paper_bleu": "paper_bleu (as the paper scores)",
    "signature": "sacreBLEU signature",
    "bleu": "BLEU",
}


def print_json(value: Any) -> None:
    print(json_line(value))


def json_line(value: Any) -> str:
    """Readable, but with no character that any reader would take for the end of the line."""
    line = json.dumps(value, ensure_ascii=False)
    return line.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")


def print_scores(scores: dict[str, Any], as_json: bool = False) -> None:
    if as_json:
        return print_json(scores)
    for key, label in _LABELS.items():
        if key in scores:
            print(f"{label:<34}{scores[key]:.2f}" if isinstance(scores[key], float) else f"{label:<34}{scores[key]}")
    return None
