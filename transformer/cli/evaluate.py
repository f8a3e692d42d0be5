"""Prints a model's perplexity on a corpus, with its BLEU and other scores, or its bits per byte.

Example:
  transformer evaluate --workdir=workdirs/multi30k --data=news=newstest2014,captions=val --metrics=bleu,chrf++
"""

import contextlib
from types import SimpleNamespace
from typing import TYPE_CHECKING

from transformer.cli import shared_flags
from transformer.cli.command_line import Flags
from transformer.cli.printing import print_scores
from transformer.errors import UserError

if TYPE_CHECKING:
    from transformer.config.schema import DataConfig
    from transformer.corpora.sets import TextSet
    from transformer.inference.translator import Translator


def define_flags(flags: Flags) -> None:
    shared_flags.define_model(flags)
    shared_flags.define_data(flags)
    flags.text(
        "source_template",
        "Joins the corpus's columns into the source, or prompts a language model. By default, the run's.",
    )
    flags.text("target_template", "Joins the corpus's columns into the target. By default, the run's. It may be empty.")
    flags.texts("reference", "A further reference, beside the corpus's own. It may be repeated.", required=False)
    shared_flags.define_examples(flags)
    shared_flags.define_metrics(flags)
    flags.text("output", "A new or empty folder for each set's translations, sources and references.")
    flags.switch("json", "Prints the scores as one JSON object.")
    shared_flags.define_decoding(flags)
    shared_flags.define_splitting(flags)


def run(arguments: SimpleNamespace) -> None:
    from etils import epath

    from transformer import storage
    from transformer.data.splits import as_decoded
    from transformer.inference.corpus_scores import evaluate_sets
    from transformer.inference.options import chosen_metrics

    with storage.new_folder(arguments.output) if arguments.output else contextlib.nullcontext() as folder:
        model = shared_flags.open_directed_model(arguments)
        metrics, options = chosen_metrics(model.config, arguments.metrics), shared_flags.decoding_options(arguments)
        sets = _sets(arguments, model)
        if arguments.examples:  # None of them may give an answer away.
            model = shared_flags.prompted(
                arguments, model, {as_decoded(record[0]) for one in sets for record in one.records}
            )
        place = "" if sets[0].name else shared_flags.data_name(arguments)
        scores, outputs = evaluate_sets(model, sets, metrics, arguments.tokenize, place, **options)
        for subset, one in outputs.items() if folder else ():
            one.write(epath.Path(str(folder)), subset or "translations")
    print_scores(scores, arguments.json)


def _sets(arguments: SimpleNamespace, model: "Translator") -> list["TextSet"]:
    """A multilingual model takes every direction that the flags leave open."""
    from transformer.corpora.directions import open_in_directions
    from transformer.corpora.documents import read_sets
    from transformer.corpora.languages import Languages
    from transformer.corpora.names import named_sets
    from transformer.corpora.sets import read_set, with_references
    from transformer.corpora.templates import Templates
    from transformer.evaluation.references import reference_streams

    if shared_flags.reads_documents(arguments, model) and not arguments.reference:
        return read_sets(shared_flags.data_name(arguments), shared_flags.text_format(arguments, model.config.data))
    data, asked = model.config.data, (arguments.source_language, arguments.target_language)
    own = Languages(data.source_language, data.target_language)
    directions = [shared_flags.languages_of(arguments, *own)]
    if data.directions and not all(asked):
        directions = [
            Languages(*sides)
            for sides in data.every_direction
            if all(side == chosen for side, chosen, name in zip(sides, own, asked, strict=True) if name)
        ] or directions
    templates = _templates(arguments, data)
    if len(directions) == 1:  # The flags may name columns, and a template has the model's own languages.
        templates = Templates(*templates).for_reading(own)
    sets = [
        one if len(directions) > 1 else one._replace(languages=own)  # The flags may have named columns.
        for name, corpora in (named_sets(shared_flags.data_name(arguments), ".") or {"": ""}).items()
        for one in read_set(name, open_in_directions(corpora, directions, templates=templates), corpora)
    ]
    if not arguments.reference:
        return sets
    if len(sets) > 1:
        raise UserError("--reference is for one set in one direction. Name just that, with --data and the languages.")
    further = [(path, one) for path in arguments.reference for one in reference_streams(path, data.target_language)]
    return [sets[0]._replace(records=with_references(sets[0].records, further))]


def _templates(arguments: SimpleNamespace, data: "DataConfig") -> tuple[str, str]:
    from transformer.corpora.templates import is_frame

    source = data.source_template if arguments.source_template is None else arguments.source_template
    if source != data.source_template and is_frame(source):
        raise UserError(
            "A source template of {source} alone is part of the model, and only data.source_template sets it. "
            "Name the column in its place, or leave --source_template out."
        )
    return source, data.target_template if arguments.target_template is None else arguments.target_template
