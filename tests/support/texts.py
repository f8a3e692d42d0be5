"""Running text for tests."""

import json
import random

from tests.support.configs import tiny, tiny_config

_WORDS = [
    "the",
    "keeper",
    "sailor",
    "clerk",
    "counted",
    "opened",
    "painted",
    "every",
    "small",
    "harbour",
    "lamp",
    "rope",
    "boats",
    "crates,",
    "tide.",
    "dawn\n",
]


def prose(words, seed):
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def text_settings(folder, documents, **overrides):
    """A decoder-only `causal_lm`, unless the overrides say otherwise."""
    (file := folder / "documents.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    usual = {"data__train": file, "data__task": "causal_lm", "model__num_encoder_layers": 0, "data__vocab_size": 320}
    sentinels = {"data__vocab_size": 420} if overrides.get("data__task") in ("span_corruption", "masked_lm") else {}
    return usual | {"data__target_language": "en"} | sentinels | overrides


def text_config(folder, documents, **overrides):
    return tiny(**text_settings(folder, documents, **overrides))


def asked_text_config(folder, documents, **overrides):
    return tiny_config(**text_settings(folder, documents, **overrides))
