"""A run's decoding settings, languages and metrics, with a caller's changes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from transformer.config import fields
from transformer.config.metrics import TITLES, metric_names
from transformer.config.schema import Config, DataConfig, DecodeConfig
from transformer.corpora import templates
from transformer.corpora.conversations import SPEAKERS
from transformer.corpora.languages import find_label, lacking, means
from transformer.errors import UserError, suggest
from transformer.inference.texts import one_text
from transformer.tokenizers.protocol import Tokenizer

_SAMPLING = ("sample", "mbr")
# The strategies that use each option, where not all of them do.
_USED_BY = {
    "beam_size": ("beam",),
    "alpha": ("beam",),
    "length_penalty": ("beam",),
    "stopping": ("beam",),
    "renormalize": ("beam",),
    "temperature": _SAMPLING,
    "top_k": _SAMPLING,
    "top_p": _SAMPLING,
    "seed": _SAMPLING,
    "samples": ("mbr",),
    "utility": ("mbr",),
}


def with_options(config: DecodeConfig, options: Mapping[str, Any]) -> DecodeConfig:
    """Refuses an option that is out of range, or that the strategy would ignore."""
    hints = fields.field_types(DecodeConfig)
    for name in options:
        if name in ("checkpoint", "average_last"):
            raise UserError(f"{name} chooses the weights, so pass it to transformer.load.")
        if name not in hints:
            raise UserError(f"Unknown decoding option {name}. {suggest(name, hints)}")
    config = dataclasses.replace(config, **{name: fields.convert(hints[name], v, name) for name, v in options.items()})
    for name in options:
        if config.strategy not in _USED_BY.get(name, (config.strategy,)):
            strategies = " or ".join(f"--strategy={strategy}" for strategy in _USED_BY[name])
            raise UserError(f"The strategy {config.strategy} ignores --{name}. Leave it out, or add {strategies}.")
    if "draft_tokens" in options and not config.draft:
        raise UserError("--draft_tokens does nothing without a draft. Add --draft=ngram, or --draft=WORKDIR.")
    if config.max_tokens and "max_extra_length" in options:
        raise UserError(f"max_tokens is {config.max_tokens}, which replaces --max_extra_length. Add --max_tokens=0.")
    if "min_tokens" in options and 0 < config.max_tokens < config.min_tokens:
        raise UserError(f"--min_tokens={config.min_tokens} is more than max_tokens={config.max_tokens}. Raise that.")
    return config


def require_nbest(config: DecodeConfig, count: int) -> None:
    most, flag = {"beam": (config.beam_size, "--beam_size"), "mbr": (config.samples, "--samples")}.get(
        config.strategy, (1024, "the limit")
    )
    if not 1 <= count <= most:
        raise UserError(f"--nbest is {count}; it must be from 1 to {flag}, which is {most}.")


def chosen_metrics(config: Config, asked: str | Sequence[str] | None) -> list[str]:
    """By default the run's own, but for a researcher's code and learned metrics, which run only when named."""
    if asked is None:
        return [name for name in config.train.all_metrics if name in TITLES]
    if not config.translates:
        raise UserError("A language model is scored by its loss alone. Leave out --metrics.")
    return metric_names(fields.convert(str, asked, "--metrics"), "--metrics")


def prompting(config: Config, template: str | None, source: str | None, target: str | None) -> DataConfig:
    """The `data` group of a language model that is given pairs to follow."""
    data = config.data
    is_a_language_model = data.task == "causal_lm" or data.prompted or (data.chat and config.translates)
    if not is_a_language_model or (config.model.has_encoder and not data.chat):
        raise UserError("Only a language model can be prompted. This model reads its sources as it was trained to.")
    if (
        not (template := data.source_template if template is None else one_text(template, "source_template"))
        and not config.translates
    ):
        raise UserError("Say what to ask the model for, as in --source_template='Translate to German: {source}'.")
    has_languages = config.translates and (data.source_language != SPEAKERS.source or template == data.source_template)
    source = source or (data.source_language if has_languages else "en")
    target = target or (data.target_language if has_languages else "de")
    if template and not templates.Templates(template).columns and not templates.is_frame(template):
        raise UserError("--source_template needs {source}, where the text goes.")
    asked = dataclasses.replace(data, task="seq2seq", source_template=template, prompted=not data.chat)
    return asked.towards(source, target)


def direct(data: DataConfig, tokenizer: Tokenizer, source: str | None, target: str | None) -> DataConfig:
    """With the languages that a caller asks for, if the model has them."""
    asked = {"source": source, "target": target}
    chosen = {"source": data.source_language, "target": data.target_language}
    trained = dict(zip(asked, zip(*data.every_direction, strict=True), strict=True))
    for side, name in ((side, one_text(name, f"{side}_language")) for side, name in asked.items() if name):
        known = list(dict.fromkeys(trained[side]))
        if side in tokenizer.codes:
            chosen[side] = name
        elif data.directions and (index := find_label(name, known, "This model", side)) is not None:
            chosen[side] = known[index]
        elif data.directions:
            raise lacking(f"As a {side}, this model", side, name, known, most=len(known))
        elif not means(name, chosen[side]):
            raise UserError(f"This run is {data.direction}, and its model cannot be given --{side}_language={name}.")
    # A side that is not named follows the one that is.
    if data.directions and not (source and target) and tuple(chosen.values()) not in data.every_direction:
        side = "target" if target else "source"
        if chosen[side] in trained[side]:
            return data.towards(*data.every_direction[trained[side].index(chosen[side])])
    return data.towards(*chosen.values())
