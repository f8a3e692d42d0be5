"""A model as Transformers stores it."""

import copy
import dataclasses
import json
from pathlib import Path

from etils import epath

from transformer import storage
from transformer.console import log
from transformer.inference.translator import Translator
from transformer.pretrained import generation, weights
from transformer.pretrained.families.family import Values
from transformer.pretrained.families.registry import family_of
from transformer.pretrained.model_card import write_card
from transformer.pretrained.tokenizer_export import as_their_tokenizer
from transformer.storage import Location
from transformer.tokenizers.huggingface import (
    ORIGINAL_CONFIG,
    HuggingFaceTokenizer,
    for_every_version,
    import_transformers,
)

_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# Of the original's config. They would outrank generation_config.json, or describe other weights than these.
_OUTDATED = (
    *generation.with_defaults({}),
    "torch_dtype",
    "_name_or_path",
    "dense_act_fn",
    "is_gated_act",
    "auto_map",
    "rope_parameters",
)


def export(translator: Translator, output: Location) -> None:
    """Writes the weights, both configs and the tokenizer, into a folder that appears only when whole."""
    parameters = translator.live.parameters("Transformers")
    import_transformers()
    from safetensors.numpy import save_file

    config, tokenizer = translator.config, translator.tokenizer
    # Their sinusoids end too, so there must be room for the longest output.
    room = config.data.max_length + (0 if config.model.positions == "learned" else config.decode.max_extra_length)
    model = dataclasses.replace(config.model, max_positions=config.model.max_positions or room)
    original = original_config(translator)
    family = family_of(model, original)
    theirs: Values = (
        original | family.their_values(model) | {"tie_word_embeddings": weights.is_tied_for_them(family, parameters)}
    )
    for stack in (theirs[name] for name in ("encoder", "decoder") if name in theirs):
        stack |= {
            key: theirs[key] for key in ("vocab_size", "tie_word_embeddings", *_SPECIAL_TOKENS[:3]) if key in theirs
        }
    if tokenizer.framing[0]:  # Where pipelines look for it. The original's tasks would outrank it.
        theirs |= {"prefix": tokenizer.framing[0], "task_specific_params": None}
    if "decoder_vocab_size" in theirs:
        theirs["decoder_vocab_size"] = tokenizer.size
    settings, lost = generation.their_settings(config.decode, tokenizer, model.max_positions)

    with storage.new_folder(output) as folder:
        write_tokenizer(translator, folder)
        write_card(translator, folder, "transformers", advice_on_inputs(translator))
        storage.write_json(epath.Path(folder / "config.json"), theirs)
        special = {key: theirs[key] for key in _SPECIAL_TOKENS if theirs.get(key) is not None}
        storage.write_json(epath.Path(folder / "generation_config.json"), special | settings)
        save_file(weights.their_tensors(family, model, parameters), folder / "model.safetensors", {"format": "pt"})
    if lost:
        log.warning(f"Transformers has no {' and no '.join(lost)}, so its search will differ a little.")


def advice_on_inputs(translator: Translator) -> list[str]:
    tokenizer = translator.tokenizer
    advice = [f"Put {around} each source."] if (around := tokenizer.left_to_the_user()) else []
    if tokenizer.is_chat:
        return [*advice, "Give each source as the user's message, through the tokenizer's chat template."]
    if translator.config.has_prompts and isinstance(tokenizer, HuggingFaceTokenizer) and not tokenizer.runs_on:
        advice.append("Put the start token before each source, and the end token after it.")
    return advice


def original_config(translator: Translator) -> Values:
    tokenizer = translator.tokenizer
    values = {
        "vocab_size": tokenizer.size,
        "eos_token_id": list(tokenizer.ends) if len(tokenizer.ends) > 1 else tokenizer.eos,
        "dtype": "float32",
    }
    if translator.config.model.has_encoder:
        values["decoder_start_token_id"] = tokenizer.start
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        no_layer_drop = {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}
        return values | no_layer_drop | {"bos_token_id": tokenizer.start, "pad_token_id": tokenizer.unknown}
    stated = json.loads(tokenizer.files[ORIGINAL_CONFIG])
    defaults = import_transformers().CONFIG_MAPPING[stated["model_type"]](**copy.deepcopy(stated))
    special = {key: getattr(defaults, key, None) for key in _SPECIAL_TOKENS}
    return special | {key: value for key, value in stated.items() if key not in _OUTDATED} | values


def write_tokenizer(translator: Translator, folder: Path) -> None:
    tokenizer, config = translator.tokenizer, translator.config
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        as_their_tokenizer(tokenizer, config).save_pretrained(folder)
        settings = epath.Path(folder / "tokenizer_config.json")
        storage.write_json(settings, for_every_version(storage.read_json(settings)))
        return
    for name, content in tokenizer.exported_files().items():
        (folder / Path(name).name).write_bytes(content)
