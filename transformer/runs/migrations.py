"""All that is known of earlier formats. Each function gives what was saved as the current format would have it.

Format 1 had fewer keys, shorter names for the optimizer's state, no buffers, and no hashes of the data in its
checkpoints. Format 2 had no tasks, and two names of parameters that came from wrappers. A run that is resumed keeps its
older checkpoints, so those are judged by their own records and not by the workdir's version.
"""

import re
from collections.abc import Iterable
from typing import Any

from transformer.corpora.languages import is_language
from transformer.data.prepare_text import HASH_PREFIX

FORMAT_VERSION = 3

# What a key meant in a workdir that was saved before it existed. These never change, though new runs' defaults may.
_ABSENT: dict[str, dict[str, Any]] = {
    "model": {
        "num_kv_heads": 0, "token_dropout": 0.0, "norm_type": "layer", "norm_epsilon": 1e-06, "position_offset": 0,
        "max_positions": 0, "tie_positions": True, "relative_buckets": 32, "relative_distance": 128, "gated": False,
        "feed_forward_bias": True, "attention_bias": False, "qk_norm": False, "qkv_gain": 1.0, "tie": "all",
        "scale_embeddings": True, "embedding_norm": False, "scale_output": False, "output_bias": False,
        "lora_rank": 0, "prefix_attention": False,
        "activation_dropout": 0.0, "output_dropout": 0.0, "rotary_base": 10000.0, "experts": 0,
        "experts_per_token": 2, "balance_weight": 0.01, "window": 0, "scan": "auto", "rotary_pairs": "interleaved",
        "rotary_scaling": 1.0, "rotary_wavelengths": [], "rotary_layers": "", "attention_scale": 0.0,
        "attention_cap": 0.0, "window_layers": "", "window_rotary_base": 0.0, "logit_cap": 0.0, "lora_alpha": 0.0,
        "lora_maps": "", "parametrization": "standard", "base_width": 0, "base_d_k": 0, "output_transform": False,
    },
    "data": {
        "synthetic": "", "directions": "", "temperature": 1.0, "source_prefix": "", "target_max_length": 0,
        "truncate": False, "bpe_dropout": 0.0, "case_noise": 0.0, "copy_noise": 0.0, "transform": "",
        "noise_variants": 4, "options": {}, "source_template": "", "target_template": "", "vocabulary_type": "bpe",
        "add_pieces": 0, "new_tokens": 0, "text": "", "chat": False,
        "prompted": False, "row_ratio": 1.0,
    },
    "train": {
        "fused_attention": False, "fused_loss": True, "r_drop": 0.0, "teacher": "", "teacher_weight": 1.0,
        "objective": "", "trainable": "", "callbacks": "", "metrics": "", "best_by": "loss", "evals_per_bleu": 1,
        "profile_steps": 0, "score_test": True, "options": {}, "frozen_dtype": "float32", "base_model": "",
        "flops": 0.0, "diagnostics": False, "reward": "",
    },
    "optimizer": {
        "options": {},
    },
    "mesh": {
        "expert": 1, "sequence": 1,
    },
    "decode": {
        "stopping": "exact", "min_tokens": 0, "max_tokens": 0, "no_repeat_ngram": 0, "force_first": True,
        "force_last": False, "keep_whitespace": False, "repetition_penalty": 1.0, "renormalize": False,
        "processors": "", "stop": [], "utility": "chrf", "draft": "", "draft_tokens": 7,
    },
}  # fmt: skip


def config_values(saved: dict[str, Any]) -> dict[str, Any]:
    """The content of config.json."""
    values = saved | {group: absent | saved.get(group, {}) for group, absent in _ABSENT.items()}
    values["data"].setdefault("task", "causal_lm" if values["model"].get("num_encoder_layers") == 0 else "seq2seq")
    is_of_lines = values["data"]["task"] == "causal_lm" and values["data"].get("train")  # An import has no corpus.
    values["data"].setdefault("documents", "line" if is_of_lines else "file")
    values["decode"].setdefault("split_sentences", _translates_sentences(values["model"], values["data"]))
    return values


def _translates_sentences(model: dict[str, Any], data: dict[str, Any]) -> bool:
    """Earlier formats did not measure it. Of the published families, only BART and T5 may have another job."""
    is_bart = model["embedding_norm"] and model.get("norm") == "post"
    is_t5 = model["norm_type"] == "rms" and model.get("attention") == "dot"
    has_another_job = is_bart or (is_t5 and not data["source_prefix"].startswith("translate"))
    languages = [data.get(f"{side}_language", "") for side in ("source", "target")]
    return all(map(is_language, languages)) and not (has_another_job or data["truncate"] or data["target_max_length"])


def checkpoint_record(saved: dict[str, Any], provenance: Any) -> dict[str, Any]:
    """`provenance` reads the workdir's file of that name."""
    identity = {f"model.{key}": value for key, value in _ABSENT["model"].items()} | saved["identity"]
    hashes = saved["data"] if "data" in saved else next((start["data"] for start in provenance()), None)
    return {"dtypes": {}, "shared": []} | saved | {"identity": identity, "data": hashes}


def has_comparable_hashes(is_running_text: bool, hashes: dict[str, str]) -> bool:
    """A language model's were once of its lines as examples, less the long ones, which nothing makes now."""
    return not is_running_text or hashes["train"].startswith(HASH_PREFIX)


def stored_names(record: dict[str, Any], item: str, names: Iterable[str]) -> dict[str, str]:
    """The name under which a checkpoint holds each array of an item. Two counts of format 1 may share one."""
    if record.get("format_version") == FORMAT_VERSION:
        return {name: name for name in names}
    stored = {name: name for name in names}
    known = record["shapes"] if item in ("parameters", "ema") else record.get("other_shapes", {}).get(item, {})
    if item == "optimizer" and "rate.count" in stored and "rate.count" not in known:
        is_muon = any(".muon." in name for name in stored)
        stored = {name: _in_format_1(name, is_muon) for name in stored}
    unwrapped = {re.sub(r"\.adjust(?=\.(query|key)_norm\.)|\.of_all_heads(?=\.)", "", name): name for name in known}
    return {name: unwrapped.get(one, one) for name, one in stored.items()}


def _in_format_1(name: str, is_muon: bool) -> str:
    if name == "rate.count":
        return "adam.count" if is_muon else "count"
    return re.sub(r"^direction\.(?:inner_states\.(\w+\.)inner_state\.(?:\d+\.)?)?", r"\1", name)


def without_running_statistics(module: Any) -> Any:
    """For a checkpoint of format 1, which saved no buffers: its batch norms have always measured each batch."""
    module.set_attributes(use_running_average=False, raise_if_not_found=False)
    return module
