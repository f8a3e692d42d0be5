"""Flags that several commands share."""

import dataclasses
import itertools
from collections.abc import Container
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from transformer.cli import command_line
from transformer.cli.command_line import Flags
from transformer.errors import UserError

if TYPE_CHECKING:
    from transformer.corpora.corpus import Corpus
    from transformer.corpora.documents import Format
    from transformer.corpora.languages import Languages
    from transformer.inference.translator import Translator

_DECODING = {
    "strategy": "beam, sample or mbr. This and the flags below default to the run's own decode group.",
    "beam_size": "Hypotheses kept at each step. 1 is greedy.",
    "alpha": "The length penalty's exponent.",
    "length_penalty": "gnmt, the paper's ((5+n)/6)^alpha, or power, n^alpha.",
    "max_extra_length": "How many tokens longer than its source a translation may be.",
    "stopping": "exact goes on until no hypothesis could still win. first ends once a beam's worth have ended. "
    "heuristic is Transformers' default rule.",
    "min_tokens": "The fewest new tokens before the end token.",
    "max_tokens": "The most new tokens, with the end token. It replaces --max_extra_length.",
    "no_repeat_ngram": "No run of this many tokens may come twice. 0 is off.",
    "repetition_penalty": "Above 1, makes the tokens that are written already less likely.",
    "processors": "Your own logits processors, as a list of module:name.",
    "renormalize": "true gives the probability of banned tokens to the others.",
    "force_first": "true starts with what a published model has before every target, such as its language's token.",
    "force_last": "true makes the last token within the limit the end token.",
    "temperature": "Divides the logits before sampling.",
    "top_k": "Samples from only this many of the most likely tokens. 0 is all.",
    "top_p": "Samples from only the most likely tokens that together reach this probability.",
    "samples": "How many samples MBR chooses among.",
    "utility": "The metric that MBR chooses by.",
    "seed": "The seed of sampling.",
    "keep_whitespace": "true leaves a source's tabs, indents and runs of spaces as they are.",
    "batch_size": "Sentences decoded at once.",
    "draft": "Speculative decoding. ngram guesses from the text so far, and a smaller run's workdir from that model.",
    "draft_tokens": "How many tokens the draft guesses at a time.",
}


def define_config(flags: Flags, *, required: bool = True) -> None:
    flags.text(
        "config",
        "A shipped name (quickstart, multi30k, multi30k_reference, base, big, table3, methods, finetune, "
        "summarize, g2p, language_model, shakespeare, pretrain, scaling) or a path, with an optional :variant, "
        "or a run's workdir. Change any key with --config.KEY=VALUE.",
        required=required,
    )
    flags.switch("trust_code", "Lets a run that --config, train.init_from or train.teacher names import its plugins.")


def load_config(arguments: SimpleNamespace) -> Any:
    from transformer.runs import configs

    return configs.load_config(arguments.config, arguments.overrides, trust_code=arguments.trust_code)


def define_model(flags: Flags, *, computes: bool = True, ensembles: bool = True) -> None:
    flags.texts("workdir", "The folder of a trained run." + " Repeat it for an ensemble." * (computes and ensembles))
    flags.text("checkpoint", "best, last, average, ema or a step. By default, the run's decode.checkpoint.")
    flags.number("average_last", "How many scheduled checkpoints `average` takes.")
    flags.switch("trust_code", "Lets the run import the researcher's module that it names.")
    if computes:
        flags.text("dtype", "auto, float32 or bfloat16.")
    if computes and ensembles:
        flags.text("mesh", "Splits the weights among the devices, as in fsdp=2,tensor=2.")


def define_decoding(flags: Flags) -> None:
    """But for those that the command has defined in its own way."""
    for name, description in _DECODING.items():
        if name not in flags.values:
            flags.text(name, description)
    flags.texts(
        "stop", "Ends an output before this text, in which \\n is a line break. It may be repeated.", required=False
    )


def define_examples(flags: Flags) -> None:
    flags.text("examples", "A corpus whose first pairs a language model is shown before each source.")
    flags.number("shots", "How many of those pairs. By default, 5.")


def define_splitting(flags: Flags) -> None:
    flags.switch_or_number(
        "split_sentences",
        "Translates each sentence of a line by itself, and joins them again. --nosplit_sentences reads lines whole. "
        "By default, `translate` follows the run's decode.split_sentences, and `evaluate` does not split.",
    )


def define_data(flags: Flags) -> None:
    flags.texts(
        "data",
        "A corpus: a file, a prefix such as val for val.en and val.de, SOURCE+TARGET, tfds:NAME:SPLIT or "
        "hf:NAME:CONFIG:SPLIT. Commas join several, as does repeating the flag.",
    )
    flags.text("source_language", "The source's language or column in the corpus. By default, the model's, or en.")
    flags.text("target_language", "The target's language or column in the corpus. By default, the model's, or de.")
    flags.text("text", "For running text, the column that holds it.")
    flags.text("documents", "For running text, what a document is in a plain file: the file, a paragraph or a line.")


def define_metrics(flags: Flags) -> None:
    flags.text(
        "metrics",
        "A list of bleu, chrf, chrf++, ter, rouge, rougeLsum, exact_match, wer, cer, paper_bleu, token_bleu, "
        "bertscore:MODEL, comet:CHECKPOINT and your own module:name.",
    )
    flags.text("tokenize", "BLEU's tokeniser, as sacreBLEU names it: 13a, intl, zh, char, none, flores200 and others.")


def decoding_options(arguments: SimpleNamespace) -> dict[str, Any]:
    from transformer.config import fields

    given = {name: getattr(arguments, name, None) for name in (*_DECODING, "dtype")}
    if stops := getattr(arguments, "stop", None):
        given["stop"] = [stop.replace("\\n", "\n").replace("\\t", "\t") for stop in stops]
    if (splits := getattr(arguments, "split_sentences", None)) is not None:
        given["split_sentences"] = fields.convert(bool, splits, "--split_sentences")
    return {name: value for name, value in given.items() if value is not None}


def open_model(arguments: SimpleNamespace) -> "Translator":
    from transformer.console import waiting

    with waiting(f"Loading {' and '.join(arguments.workdir)}"):
        from transformer.inference.loading import load
        from transformer.inference.options import with_options
        from transformer.inference.programs import keep_traces
        from transformer.sharding.runtime import tune_process

        tune_process()
        if command_line.is_the_whole_process:
            keep_traces()
        translator = load(
            arguments.workdir,
            checkpoint=arguments.checkpoint,
            average_last=arguments.average_last,
            trust_code=arguments.trust_code,
            mesh=getattr(arguments, "mesh", None),
        )
    if translator.config.translates:
        with_options(translator.config.decode, decoding_options(arguments))  # Refuses a bad flag before any input.
    return translator


def open_directed_model(arguments: SimpleNamespace) -> "Translator":
    """The flags choose the corpus's languages or columns. Those that are languages direct a multilingual model too."""
    from transformer.corpora.conversations import SPEAKERS
    from transformer.corpora.corpus import has_conversations
    from transformer.corpora.languages import is_language, means

    model = open_model(arguments)
    if is_prompted(arguments, model):
        return prompted(arguments, model)
    may_chat = model.config.data.chat and model.config.data.task == "causal_lm" and getattr(arguments, "data", None)
    if may_chat and has_conversations(data_name(arguments)):
        return model.prompted("{source}", (), *SPEAKERS)
    data, asked = model.config.data, (arguments.source_language or "", arguments.target_language or "")
    known = [*model.tokenizer.languages, *(side for sides in data.every_direction for side in sides if data.directions)]
    languages = (name if is_language(name) or any(means(name, code) for code in known) else None for name in asked)
    if reads_documents(arguments, model):
        data = dataclasses.replace(data, documents=text_format(arguments, data).documents)
        return dataclasses.replace(model, config=dataclasses.replace(model.config, data=data))
    if arguments.text or arguments.documents:
        raise UserError("--text and --documents are for running text, and this reads pairs. Leave them out.")
    return model.directed(*languages) if known else model


def is_prompted(arguments: SimpleNamespace, model: "Translator") -> bool:
    data, examples = model.config.data, getattr(arguments, "examples", None)
    if getattr(arguments, "shots", None) is not None and not examples:
        raise UserError("--shots says how many of --examples to show. Name those.")
    follows_prompts = data.task == "causal_lm" or data.prompted or data.chat
    return bool(examples or (follows_prompts and getattr(arguments, "source_template", None)))


def prompted(arguments: SimpleNamespace, model: "Translator", unseen: Container[str] = ()) -> "Translator":
    """The examples leave out any source that is among the `unseen`."""
    from transformer.corpora.corpus import is_blank, open_corpora
    from transformer.corpora.languages import Languages

    asked = arguments.source_template, (), arguments.source_language, arguments.target_language
    model = model.prompted(*asked)
    if not arguments.examples:
        return model
    data, shots = model.config.data, 5 if arguments.shots is None else arguments.shots
    languages, templates = (
        Languages(data.source_language, data.target_language),
        (data.source_template, data.target_template),
    )
    pairs = (pair for corpus in open_corpora(arguments.examples, languages, templates=templates) for pair in corpus)
    usable = (pair for pair in pairs if not is_blank(pair, has_source=True) and " ".join(pair[0].split()) not in unseen)
    if shots < 0 or len(examples := list(itertools.islice(usable, shots))) < shots:
        raise UserError(
            f"--shots is {shots}, but {arguments.examples} has not so many pairs that are not being scored."
        )
    return model.prompted(examples=examples)


def reads_documents(arguments: SimpleNamespace, model: "Translator") -> bool:
    """With a source, a language model reads pairs of a prompt and its text."""
    return model.config.data.is_running_text and not arguments.source_language


def text_format(arguments: SimpleNamespace, own: Any) -> "Format":
    """As the flags have it, or else as `own` has, which is a Format or a run's `data` group."""
    from transformer.config import fields
    from transformer.config.schema import DataConfig
    from transformer.corpora.documents import Format

    given = {key: getattr(arguments, key, None) for key in Format._fields}
    if given["target_language"] and given["text"] is None:  # It may name the column.
        given["text"] = ""
    hints = fields.field_types(DataConfig)
    return Format(
        *(
            getattr(own, key) if value is None else fields.convert(hints[key], value, f"--{key}")
            for key, value in given.items()
        )
    )


def open_data(
    arguments: SimpleNamespace, source: str, target: str, templates: tuple[str, str] = ("", "")
) -> list["Corpus"]:
    from transformer.corpora.corpus import open_corpora

    return open_corpora(data_name(arguments), languages_of(arguments, source, target), templates=templates)


def data_name(arguments: SimpleNamespace) -> str:
    return ",".join(dict.fromkeys(arguments.data))


def languages_of(arguments: SimpleNamespace, source: str, target: str) -> "Languages":
    """As the flags have them, or else as given."""
    from transformer.corpora.languages import Languages

    source = source if arguments.source_language is None else arguments.source_language
    return Languages(source, arguments.target_language or target)
