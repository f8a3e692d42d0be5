"""`transformer.import_model`: from a published model to an ordinary workdir."""

import dataclasses
import os

import jax

from transformer import storage
from transformer.config import fields
from transformer.config.resolving import resolve
from transformer.config.schema import Config
from transformer.console import log
from transformer.corpora.languages import is_language, means
from transformer.errors import UserError, one_line
from transformer.model.state import ModelDef
from transformer.pretrained import generation, weights
from transformer.pretrained.families.family import Values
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
) -> None:
    """Writes a workdir that needs nothing else, from a name on the Hugging Face Hub or a folder.

    The languages name a corpus's sides, and direct a multilingual model. `source_prefix` goes before every source,
    and `source_template` around it. `revision` is a branch, a tag or a commit on the Hub.
    """
    folder = Workdir(workdir)
    saving.require_new(folder)
    library, repository = import_transformers(), Repository(os.fspath(model), revision)
    stated = repository.json("config.json")
    family = family_named(stated.get("model_type"), repository.name)
    try:
        theirs = library.CONFIG_MAPPING[family.model_type](**stated).to_dict()
    except Exception as error:  # Transformers checks a config in many ways.
        raise UserError(f"The config.json of {repository.name} is not valid: {one_line(error)}") from None
    ours = model_config(family.our_values(theirs))

    settings = _generation_settings(
        repository, stated, prefix := source_prefix + source_template.partition("{source}")[0]
    )
    tokenizer, named = read_tokenizer(repository, theirs, settings)
    decode, unhonoured = generation.our_decoding(settings, tokenizer)
    data = {
        **_languages(source_language, target_language, named, tokenizer, repository.name),
        "source_prefix": source_prefix,
        "source_template": source_template,
        "vocab_size": tokenizer.size,
        "max_length": min(ours.max_positions or _LENGTH_WITH_NO_LIMIT, 16384),
    }
    if not ours.has_encoder and (source_prefix or source_template or source_language):
        raise UserError(f"{repository.name} has no source. Leave out the flags about one.")
    translates = family.model_type in _TRANSLATORS or prefix.strip().lower().startswith("translate")
    decode["split_sentences"] = translates and all(is_language(data[f"{side}_language"]) for side in named)
    config = _config(fields.values_of(ours), data, decode)
    tokenizer = tokenizer.directed(config.data)

    tensors = weights.without_stale_tables(family, Tensors(repository.weight_files(), family.prefix), stated)
    tie = weights.find_tie(family, tensors, has_own_head=stated.get("tie_word_embeddings") is False)
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, tie=tie))  # type: ignore[arg-type]
    wanted = ModelDef.of(config, tokenizer.size).abstract_parameters(
        data_parallel_mesh(jax.local_devices(backend="cpu")[:1])
    )
    parameters = weights.our_parameters(family, config.model, tensors, wanted)
    origin = {"model": repository.name, "revision": repository.revision}
    saving.save_weights(folder, config, tokenizer, {"parameters": parameters}, {}, imported=origin)

    count = sum(array.size for array in parameters.values())
    log.info(f"{family.name}, {config.data.direction}, with {count:,} parameters.")
    if unhonoured:
        log.warning(f"These generation settings are not honoured: {'; '.join(unhonoured)}.")
    if not prefix and (prefixes := [task["prefix"] for task in _tasks(stated) if task.get("prefix")]):
        log.info(f"For one task, import it with one of these as --source_prefix: {', '.join(map(repr, prefixes))}.")


def _languages(
    source: str | None, target: str | None, named: Values, tokenizer: HuggingFaceTokenizer, model: str
) -> Values:
    """Those that are asked for, or else the model's own, or else English and German."""
    if tokenizer.is_of_documents:
        return {"task": "causal_lm", "target_language": target or "en"}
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
