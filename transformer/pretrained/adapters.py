"""LoRA's weights as PEFT stores them. It has B·A for each of Transformers' linear maps, where we have A·B."""

import math
import re
from collections.abc import Mapping

import numpy as np

from transformer.config.schema import LORA_MAPS, ModelConfig
from transformer.errors import UserError
from transformer.model.state import Arrays
from transformer.pretrained.families.family import Family, Link, Values

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
# Settings that are followed, or that only say how the adapter was made.
_UNDERSTOOD = re.compile(
    r"r|lora_(alpha|dropout)|(rank|alpha)_pattern|use_rslora|(target|exclude)_modules|layers_(to_transform|pattern)"
    r"|base_model_name_or_path|revision|peft_(type|version)|task_type|inference_mode|fan_in_fan_out|auto_mapping"
    r"|megatron_core|qalora_group_size|eva_config|ensure_weight_tying"
)
_PLAIN = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}  # Others change the base.


def require_plain_lora(settings: Values) -> None:
    if settings.get("peft_type") != "LORA":
        raise UserError(f"This adapter has peft_type={settings.get('peft_type')}, and only LORA can be imported.")
    for name, value in settings.items():
        if value and not _UNDERSTOOD.fullmatch(name) and value not in _PLAIN.get(name, ()):
            raise UserError(
                f"This adapter has {name}={value}, and only plain LoRA can be imported. "
                "Merge it with PEFT's merge_and_unload, and import the result."
            )


def our_adapter(
    family: Family, config: ModelConfig, settings: Values, tensors: Mapping[str, np.ndarray]
) -> tuple[Values, Arrays]:
    """The `model` keys and the parameters. A map of lower rank is padded with zeros, and its own α goes into B."""
    found, unused = dict[str, tuple[np.ndarray, np.ndarray, float]](), set(tensors)
    for module, link in _linear_maps(family, config).items():
        if (names := {f"{_PREFIX}{module}.lora_{part}.weight" for part in "AB"}) <= unused:
            unused -= names
            a, b = (tensors[name].astype(np.float32).T for name in sorted(names))
            alphas = (
                alpha
                for key, alpha in (settings.get("alpha_pattern") or {}).items()
                if re.fullmatch(rf"(.*\.)?({key})", module)
            )
            scale = next(alphas, settings["lora_alpha"]) / (math.sqrt(len(b)) if settings.get("use_rslora") else len(b))
            parts = zip(link.ours, np.split(b, len(link.ours), axis=1), strict=True)
            found |= {name.removesuffix(".kernel"): (a, part, scale) for name, part in parts}
    if unused or not found:
        raise UserError(
            f"The adapter has {min(unused, default='no tensor')}, which fits no linear map inside its base's layers."
        )
    rank, usual = max(len(one[1]) for one in found.values()), next(iter(found.values()))[2]
    parameters = {}
    for name, (a, b, scale) in found.items():
        parameters[f"{name}.lora_a"] = np.pad(a, ((0, 0), (0, rank - len(b))))
        parameters[f"{name}.lora_b"] = np.pad(b * np.float32(scale / usual), ((0, rank - len(b)), (0, 0)))
    kinds = {"inner" if name.endswith("inner.value") else name.rpartition(".")[2] for name in found}
    maps = ",".join(kind for kind in LORA_MAPS if kind in kinds)
    return {"lora_rank": rank, "lora_alpha": usual * rank, "lora_maps": maps}, parameters


def their_adapter(family: Family, config: ModelConfig, parameters: Arrays) -> tuple[Values, dict[str, np.ndarray]]:
    """GPT-2 has one map for queries, keys and values. Its rank is the sum of theirs."""
    tensors, ranks = dict[str, np.ndarray](), dict[str, int]()
    for module, link in _linear_maps(family, config).items():
        maps = [name.removesuffix(".kernel") for name in link.ours]
        if not (adapted := [name for name in maps if f"{name}.lora_a" in parameters]):
            continue
        blocks = [[np.asarray(parameters[f"{row}.lora_b"]) * (row == column) for column in maps] for row in adapted]
        a = np.concatenate([parameters[f"{name}.lora_a"] for name in adapted], axis=1)
        tensors |= {f"{_PREFIX}{module}.lora_A.weight": a.T, f"{_PREFIX}{module}.lora_B.weight": np.block(blocks).T}
        ranks[module] = a.shape[1]
    wider = {re.escape(module): rank for module, rank in ranks.items() if rank != config.lora_rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if config.has_encoder else "CAUSAL_LM",
        "r": config.lora_rank,
        "lora_alpha": config.lora_alpha or config.lora_rank,
        "target_modules": sorted({re.sub(r".*\.\d+\.", "", module) for module in ranks}),
        "rank_pattern": wider,
        "alpha_pattern": {module: rank * config.lora_scale for module, rank in wider.items()},
        "fan_in_fan_out": not next(iter(_linear_maps(family, config).values())).is_transposed,
        "bias": "none",
        "inference_mode": True,
    }
    return settings, {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}


def _linear_maps(family: Family, config: ModelConfig) -> dict[str, Link]:
    """By the name of their module."""
    links = (link for link in family.links(config) if link.ours[0].endswith(".kernel"))
    return {family.prefix + link.theirs.removesuffix(".weight"): link for link in links}
