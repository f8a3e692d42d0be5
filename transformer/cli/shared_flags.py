"""Flags that several commands share."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from transformer.cli.command_line import Flags

if TYPE_CHECKING:
    from transformer.data.corpus import Corpus
    from transformer.inference.translator import Translator

_DECODING = {
    "strategy": "beam, sample or mbr. This and the flags below default to the run's own decode group.",
    "beam_size": "Hypotheses kept at each step. 1 is greedy.",
    "alpha": "The length penalty's exponent.",
    "length_penalty": "gnmt, the paper's ((5+n)/6)^alpha, or power, n^alpha.",
    "max_extra_length": "How many pieces longer than its source a translation may be.",
    "temperature": "Divides the logits before sampling.",
    "top_k": "Samples from only this many of the likeliest pieces. 0 is all.",
    "top_p": "Samples from only the likeliest pieces that together reach this probability.",
    "samples": "How many samples MBR chooses among.",
    "seed": "The seed of sampling.",
    "batch_size": "Sentences decoded at once.",
}


def define_config(flags: Flags) -> None:
    flags.text(
        "config",
        "A shipped name (quickstart, multi30k, multi30k_reference, base, big, table3, finetune, language_model) or a "
        "path, with an optional :variant. Change any key with --config.KEY=VALUE.",
        required=True,
    )
    flags.switch("trust_code", "Lets the run that train.init_from names import a researcher's module.")


def define_model(flags: Flags, *, computes: bool = True, ensembles: bool = True) -> None:
    flags.texts("workdir", "The folder of a trained run." + " Repeat it for an ensemble." * (computes and ensembles))
    flags.text("checkpoint", "best, last, average, ema or a step. By default, the run's decode.checkpoint.")
    flags.number("average_last", "How many scheduled checkpoints `average` takes.")
    flags.switch("trust_code", "Lets the run import the researcher's module that it names.")
    if computes:
        flags.text("dtype", "auto, float32 or bfloat16.")


def define_decoding(flags: Flags) -> None:
    for name, description in _DECODING.items():
        flags.text(name, description)


def define_data(flags: Flags) -> None:
    flags.text(
        "data", "A corpus: a file, a prefix such as val for val.en and val.de, or tfds:NAME:SPLIT.", required=True
    )
    flags.text("source_language", "The source's language or column in the corpus. By default, the model's, or en.")
    flags.text("target_language", "The target's language or column in the corpus. By default, the model's, or de.")


def decoding_options(arguments: SimpleNamespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name, None) for name in (*_DECODING, "dtype")}
    return {name: value for name, value in given.items() if value is not None}


def open_model(arguments: SimpleNamespace) -> "Translator":
    from transformer.inference.loading import load
    from transformer.inference.options import with_options

    translator = load(
        arguments.workdir,
        checkpoint=arguments.checkpoint,
        average_last=arguments.average_last,
        trust_code=arguments.trust_code,
    )
    with_options(translator.config.decode, decoding_options(arguments))  # Refuses a bad flag before any input is read.
    return translator


def open_data(arguments: SimpleNamespace, source: str, target: str) -> list["Corpus"]:
    from transformer.data.corpus import open_corpora
    from transformer.data.languages import Languages

    source = source if arguments.source_language is None else arguments.source_language
    return open_corpora(arguments.data, Languages(source, arguments.target_language or target))
