"""Scores a model on a corpus. Several processes share the sentences, and each sentence counts once."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from transformer.config.schema import Config
from transformer.console import counting_lines
from transformer.corpora.corpus import nfc
from transformer.corpora.languages import Pair, Record
from transformer.corpora.sets import TextSet
from transformer.errors import UserError
from transformer.evaluation.references import References
from transformer.evaluation.scores import score_translations, scorers_of
from transformer.inference.documents import Measured
from transformer.inference.live import LiveModel
from transformer.runs.outputs import Outputs
from transformer.sharding.mesh import splits_weights
from transformer.sharding.processes import share_out
from transformer.tokenizers.protocol import Tokenizer

Scores = dict[str, Any]

_LARGEST_EXPONENT = 700.0
_COUNTS = ("sentences", "unknown_sentences", "long_sentences")


class Model(Protocol):
    @property
    def config(self) -> Config: ...
    @property
    def live(self) -> LiveModel: ...
    @property
    def tokenizer(self) -> Tokenizer: ...
    def directed(self, source_language: str, target_language: str) -> "Model": ...
    def translate(self, sentences: Sequence[str], **options: Any) -> list[str]: ...
    def score_examples(self, pairs: Sequence[Pair], *, line_numbers: Sequence[int]) -> Sequence[Any]: ...


class Evaluation(NamedTuple):
    scores: Scores
    outputs: dict[
        str, Outputs
    ]  # By the name of each subset, as `subsets_of` gives it. Empty if nothing was translated.


def evaluate_sets(
    model: Model,
    sets: Sequence[TextSet],
    metrics: Sequence[str] | None,
    tokenize: str | None = None,
    place: str = "",
    **options: Any,
) -> Evaluation:
    """The scores are the first set's, with each named one under `sets`. With no metrics, nothing is translated.

    A set's scores are the mean of its directions, each of which is under `directions`. Warnings name the `place`.
    """
    of_sets, outputs = dict[str, Scores](), dict[str, Outputs]()
    is_multilingual = any(one.languages != sets[0].languages for one in sets)
    for name, directions in itertools.groupby(sets, key=lambda one: one.name):
        of_directions = {}
        for _, languages, records in directions:
            direction = str(languages) if is_multilingual else ""
            directed = model.directed(*languages) if model.config.data.directions else model
            with counting_lines(" ".join(filter(None, (place, name, direction)))):
                of_directions[direction], written = evaluate(directed, records, metrics, tokenize, **options)
            outputs |= {".".join(filter(None, (name, direction))): written} if written else {}
        of_sets[name] = _mean(of_directions) | {"directions": of_directions} if is_multilingual else of_directions[""]
    return Evaluation(of_sets[sets[0].name] | ({"sets": of_sets} if sets[0].name else {}), outputs)


@counting_lines()
def evaluate(
    model: Model,
    records: Sequence[Record],
    metrics: Sequence[str] | None,
    tokenize: str | None = None,
    **options: Any,
) -> tuple[Scores, Outputs | None]:
    if not records:
        raise UserError("There is nothing to evaluate: the corpus is empty.")
    if not model.config.translates and (ignored := sorted(options.keys() - {"dtype"})):
        raise UserError(
            f"A language model is evaluated without decoding, so --{ignored[0]} does nothing. Leave it out."
        )
    if metrics is None or not model.config.translates:
        return _measure_loss(model, records, **options), None

    def translate(share: range) -> Sequence[str]:
        sources, lines = [records[i][0] for i in share], [i + 1 for i in share]
        return model.translate(sources, line_numbers=lines, **{"split_sentences": False} | options)

    references = References.of(records, model.config.data.target_language, tokenize)
    scorers_of(metrics, references.language, tokenize)  # Refuses a wrong one before the work.
    # Decoding reads a prompt's examples once, but the loss would read them again for every sentence.
    of_loss = (
        _of_loss(None) | {"sentences": len(records)}
        if model.tokenizer.shots
        else _measure_loss(model, records, **options)
    )
    translations = shared_out(model, translate, len(records))
    scores = score_translations(translations, references, metrics) | of_loss | {"language": references.language}
    return scores, Outputs(translations, references)


def shared_out(model: Model, work: Callable[[range], Sequence[Any]], count: int) -> list[Any]:
    """Processes that split the weights do all of it together."""
    return list(work(range(count))) if splits_weights(model.live.mesh) else share_out(work, count)


def _measure_loss(model: Model, records: Sequence[Record], **options: Any) -> Scores:
    """`loss` is the unsmoothed cross-entropy of a token, in nats, and `perplexity` is its exponential."""

    def score(share: range) -> Sequence[Any]:
        scored = model.score_examples([records[i][:2] for i in share], line_numbers=[i + 1 for i in share], **options)
        return [one.document or (*one, one.unknown) for one in scored]

    if model.config.data.is_running_text and not any(record[0] for record in records):
        return _of_documents([Measured(*one) for one in shared_out(model, score, len(records))], records)
    scored = [one[:3] for one in shared_out(model, score, len(records))]
    kept = [(total, tokens) for total, tokens, _ in scored if total is not None]
    loss = -math.fsum(total for total, _ in kept) / (sum(tokens for _, tokens in kept) or 1) if kept else None
    unknown = sum(bool(count) for *_, count in scored)
    left_out = {"unknown_sentences": unknown, "long_sentences": len(records) - len(kept) - unknown}
    return _of_loss(loss) | {"sentences": len(records)} | {key: count for key, count in left_out.items() if count}


def _of_documents(measured: Sequence[Measured], records: Sequence[Record]) -> Scores:
    """`bits_per_byte` is the loss in bits, times the text's tokens for each byte of its UTF-8."""
    _, weight, unknown, length = map(sum, zip(*measured, strict=True))
    loss = -math.fsum(one.log_probability for one in measured) / weight if weight else None
    size = sum(len(nfc(record[1]).encode()) for record in records)
    scores = _of_loss(loss) | {"bits_per_byte": loss * length / size / math.log(2) if loss and size else None}
    counts = {"sentences": len(records), "documents": len(records), "tokens": weight}
    return scores | counts | ({"unknown_tokens": unknown} if unknown else {})


def _of_loss(loss: float | None) -> Scores:
    return {"loss": loss, "perplexity": None if loss is None else math.exp(min(loss, _LARGEST_EXPONENT))}


def _mean(of_directions: dict[str, Scores]) -> Scores:
    """Each direction counts alike. A signature is kept only if all share it."""
    mean: Scores = {}
    for key, value in next(iter(of_directions.values())).items():
        values = [scores.get(key) for scores in of_directions.values()]
        if all(isinstance(one, float) for one in values):
            mean[key] = statistics.fmean(values)  # type: ignore[arg-type]
        elif all(other == value for other in values):
            mean[key] = value
    counts = {key: sum(one.get(key, 0) for one in of_directions.values()) for key in _COUNTS}
    return mean | _of_loss(mean.get("loss")) | {key: count for key, count in counts.items() if count}
