"""Records the names and shapes of Transformers' tensors, and its logits, so that the quick tests need no PyTorch.

python -m tests.pretrained.make_transformers_outputs
"""

import copy
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.support.published import (
    DECODERS,
    ENCODERS,
    EVERY_CONFIG,
    RECORDED,
    SIZE,
    SOURCES,
    TARGETS,
    TODAYS,
    write_model,
)


def class_of(name):
    if name in ENCODERS:
        return transformers.AutoModelForMaskedLM
    return transformers.AutoModelForCausalLM if name in DECODERS else transformers.AutoModelForSeq2SeqLM


def shapes_of(name):
    model = class_of(name).from_config(
        transformers.AutoConfig.for_model(**copy.deepcopy((EVERY_CONFIG | ENCODERS)[name]), vocab_size=SIZE)
    )
    if name in ENCODERS:
        return {key: list(x.shape) for key, x in model.state_dict().items() if ".decoder." not in key}
    unsaved = [*["embed_tokens"] * (name not in TODAYS), *["embed_positions"] * (name == "marian")]
    unsaved += [] if EVERY_CONFIG[name].get("tie_word_embeddings") is False else ["lm_head"]
    return {key: list(x.shape) for key, x in model.state_dict().items() if not any(part in key for part in unsaved)}


def logits_of(name, folder):
    """Of each pair by itself, end to end."""
    model, logits = class_of(name).from_pretrained(folder, attn_implementation="eager"), []
    for source, target in zip(SOURCES, TARGETS, strict=True):
        inputs = {"input_ids": target} if name in DECODERS else {"input_ids": source, "decoder_input_ids": target}
        inputs = {"input_ids": source} if name in ENCODERS else inputs
        logits.append(model(**{key: torch.tensor([ids]) for key, ids in inputs.items()}).logits[0])
    return torch.cat(logits).detach().numpy()[:, ::10]


if __name__ == "__main__":
    recorded = {}
    for name in EVERY_CONFIG | ENCODERS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_model(Path(scratch, name), name, shapes := shapes_of(name))
            recorded |= {f"{name}.shapes": json.dumps(shapes), f"{name}.logits": logits_of(name, folder)}
    np.savez_compressed(RECORDED, **recorded)
