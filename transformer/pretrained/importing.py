"""`transformer.import_model`: from a published model to an ordinary workdir."""

import copy
import dataclasses
import itertools
import os
from typing import Any

import jax
import numpy as np

from transformer import storage
from transformer.config import fields
from transformer.config.resolving import resolve
from transformer.config.schema import Config, ModelConfig
from transformer.console import log
from transformer.corpora.languages import is_language, means
from transformer.errors import UserError, one_line
from transformer.model.lora import is_lora
from transformer.model.state import ModelDef
from transformer.pretrained import adapters, generation, weights
from transformer.pretrained.families.family import Family, Values
from transformer.pretrained.families.registry import family_named, model_config
from transformer.pretrained.hub import Repository
from transformer.pretrained.special_tokens import read_tokenizer
from transformer.pretrained.tensors import Tensors
from transformer.runs import saving
from transformer.runs.configs import load_config
from transformer.runs.workdir import Workdir
from transformer.sharding.mesh import data_parallel_mesh
from transformer.storage import Location
from transformer.tokenizers.huggingface import HuggingFaceTokenizer, import_transformers

_TRANSLATORS = ("marian", "m2m_100", "mbart")
_LENGTH_WITH_NO_LIMIT = 512  # What T5 was trained on.


@storage.explaining_denial()
def import_model(
    model: Location,
    workdir: Location,
    *,
    source_language: str | None = None,
    target_language: str | None = None,
    source_prefix: str = "",
    source_template: str = "",
    revision: str | None = None,
    base: Location | None = None,
) -> None:
    """Writes a workdir that needs nothing else, from a name on the Hugging Face Hub or a folder.

    The languages name a corpus's sides, and direct a multilingual model. `source_prefix` goes before every source,
    and `source_template` around it. `revision` is a branch, a tag or a commit on the Hub. A PEFT adapter is put on the
    model that it names, or on `base`.
    """
    folder = Workdir(workdir)
    saving.require_new(folder)
    import_transformers()
    adapter, repository = _adapter_and_base(Repository(os.fspath(model), revision), base)
    family, stated, theirs, ours = read_config(repository)

    settings = _generation_settings(
        repository, stated, prefix := source_prefix + source_template.partition("{source}")[0]
    )
    tokenizer, named = read_tokenizer(repository, theirs, settings, adapter)
    decode, unhonoured = generation.our_decoding(settings, tokenizer)
    data = {
        **_languages(source_language, target_language, named, tokenizer, repository.name),
        "source_prefix": source_prefix,
        "source_template": source_template,
        "chat": tokenizer.has_chat_template,
        "vocab_size": tokenizer.size,
        "max_length": min(ours.max_positions or _LENGTH_WITH_NO_LIMIT, 16384),
    }
    if not ours.has_decoder and (source_prefix or source_template or source_language or adapter):
        raise UserError(f"{repository.name} is an encoder. It takes no source language, prefix, template or adapter.")
    if not ours.has_encoder and (source_prefix or source_template or source_language):  # It is prompted to translate.
        data |= {
            "prompted": not tokenizer.has_chat_template,
            "task": "seq2seq",
            "source_language": source_language or "en",
            "target_language": target_language or "de",
        }
    translates = family.model_type in _TRANSLATORS or prefix.strip().lower().startswith("translate")
    decode["split_sentences"] = (
        translates and ours.has_encoder and all(is_language(data[f"{side}_language"]) for side in named)
    )
    config = _config(fields.values_of(ours), data, decode)
    tokenizer = tokenizer.directed(config.data)

    tensors = Tensors.in_files(repository.weight_files(), family.prefix)
    config = dataclasses.replace(config, model=settled_by(tensors, family, config.model, stated, theirs))
    dtype, of_adapter = weights.published_dtype(family, config.model, tensors), dict[str, Any]()
    if adapter:
        its_tensors = Tensors.in_files([adapter.file(adapters.WEIGHTS)], prefix="")
        lora, of_adapter = adapters.our_adapter(family, config.model, adapter.json(adapters.CONFIG), its_tensors)
        config = dataclasses.replace(config, model=dataclasses.replace(config.model, **lora))
    where = repository.name if repository.revision else os.path.abspath(os.path.expanduser(repository.name))
    train = dataclasses.replace(config.train, frozen_dtype=dtype, base_model=where)  # type: ignore[arg-type]
    config = dataclasses.replace(config, train=train)
    wanted = ModelDef.of(config, tokenizer.size).abstract_parameters(
        data_parallel_mesh(jax.local_devices(backend="cpu")[:1])
    )
    parameters = itertools.chain(
        weights.our_parameters(family, config.model, tensors, wanted, dtype), _placed_adapter(of_adapter, wanted)
    )
    origin = {"model": repository.name, "revision": repository.revision} | (
        {"adapter": adapter.name} if adapter else {}
    )
    saving.save_weights(folder, config, tokenizer, parameters, {}, {}, imported=origin)

    count = sum(array.size for array in wanted.values())
    log.info(f"{family.name}, {config.data.direction}, with {count:,} parameters.")
    if not ours.has_decoder and not config.model.output_transform:
        log.warning("It has no head for masked tokens, and no other head is imported. Use its vectors, or train one.")
    if unhonoured:
        log.warning(f"These generation settings are not honoured: {'; '.join(unhonoured)}.")
    if not prefix and (prefixes := [task["prefix"] for task in _tasks(stated) if task.get("prefix")]):
        log.info(f"For one task, import it with one of these as --source_prefix: {', '.join(map(repr, prefixes))}.")


def read_config(repository: Repository) -> tuple[Family, Values, Values, ModelConfig]:
    """The family, its config.json as stated and with Transformers' defaults, and our `model` group."""
    stated = repository.json("config.json")
    family, library = family_named(stated.get("model_type"), repository.name), import_transformers()
    family.require_understood(stated)
    try:
        theirs = library.CONFIG_MAPPING[family.model_type](**copy.deepcopy(stated)).to_dict()
    except Exception as error:  # Transformers checks a config in many ways.
        raise UserError(f"The config.json of {repository.name} is not valid: {one_line(error)}") from None
    return family, stated, theirs, model_config(family.our_values(theirs))


def settled_by(tensors: Tensors, family: Family, ours: ModelConfig, stated: Values, theirs: Values) -> ModelConfig:
    """With the keys that only the tensors tell."""
    changes, tying = family.tidy(tensors), _tying(family, stated, theirs)
    weights.drop_stale_head(family, tensors, tying)
    has_own_head = tying.get("tie_word_embeddings") is False and changes.get("output_transform", True)
    return dataclasses.replace(ours, **changes, tie=weights.find_tie(family, tensors, has_own_head))  # type: ignore[arg-type]


def _adapter_and_base(repository: Repository, base: Location | None) -> tuple[Repository | None, Repository]:
    if not repository.has(adapters.CONFIG):
        if base:
            raise UserError(f"--base is for a PEFT adapter, and {repository.name} is a whole model. Leave it out.")
        return None, repository
    adapters.require_plain_lora(settings := repository.json(adapters.CONFIG))
    if not (name := base or settings.get("base_model_name_or_path")):
        raise UserError(f"The adapter {repository.name} does not name its base model. Name it with --base.")
    try:
        return repository, Repository(os.fspath(name), None if base else settings.get("revision"))
    except UserError as error:
        raise UserError(f"Cannot open the adapter's base model, which --base may name anew. {error}") from None


def _placed_adapter(parameters: Values, wanted: Values) -> list[tuple[str, jax.Array]]:
    """A map that the adapter leaves alone gets zeros."""
    arrays = {
        name: parameters.get(name, np.zeros(like.shape, np.float32)) for name, like in wanted.items() if is_lora(name)
    }
    if misfit := next((name for name in arrays if arrays[name].shape != wanted[name].shape), None):
        raise UserError(f"The adapter does not have the shape of its base model's {misfit}. Name its own with --base.")
    return [(name, jax.device_put(array, wanted[name].sharding)) for name, array in arrays.items()]


def _tying(family: Family, stated: Values, theirs: Values) -> Values:
    """Transformers' default differs among today's families. What it says of T5 cannot be trusted."""
    return stated if "shared" in family.tables else {"tie_word_embeddings": theirs.get("tie_word_embeddings", True)}


def _languages(
    source: str | None, target: str | None, named: Values, tokenizer: HuggingFaceTokenizer, model: str
) -> Values:
    """Those that are asked for, or else the model's own, or else English and German."""
    if tokenizer.is_of_documents or tokenizer.own_mask is not None:
        return {"task": "causal_lm" if tokenizer.is_of_documents else "masked_lm", "target_language": target or "en"}
    if (
        tokenizer.languages
        and not target
        and not any(means(code, named["target"] or "de") for code in tokenizer.languages)
    ):
        raise UserError(
            f"{model} writes several languages. Choose one with --target_language: {', '.join(tokenizer.languages)}."
        )
    turned = [(source, named["target"]), (target, named["source"])]
    if (
        not tokenizer.languages
        and named["source"] != named["target"]
        and any(a and b and means(b, a) for a, b in turned)
    ):
        raise UserError(
            f"{model} translates from {named['source']} into {named['target']}, and not the other way. "
            "Leave out the languages, or import the model of that direction."
        )
    source, target = source or named["source"] or "en", target or named["target"] or "de"
    if source.casefold() == target.casefold():
        raise UserError(
            f"{model} would read and write {target}. Name another with --source_language or --target_language. "
            "For a task within one language, they are the names of your columns, such as article and summary."
        )
    return {"source_language": source, "target_language": target}


def _generation_settings(repository: Repository, stated: Values, source_prefix: str) -> Values:
    """Older models keep them in config.json. T5 has some for each task, which its prefix names."""
    own = repository.json("generation_config.json") if repository.has("generation_config.json") else stated
    of_task = [
        task for task in _tasks(stated) if source_prefix and task.get("prefix", "").strip() == source_prefix.strip()
    ]
    return generation.with_defaults(own | (of_task[0] if of_task else {}))


def _tasks(stated: Values) -> list[Values]:
    return [task for task in (stated.get("task_specific_params") or {}).values() if isinstance(task, dict)]


def _config(model: Values, data: Values, decode: Values) -> Config:
    """What the model does not settle stays as in `base`. It has no corpus."""
    groups = {"model": model, "data": data, "decode": decode}
    overrides = {f"{group}.{key}": value for group, values in groups.items() for key, value in values.items()}
    return saving.of_weights_alone(resolve(load_config("base", overrides)))
