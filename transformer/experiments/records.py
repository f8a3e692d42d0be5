"""What a comparison reads from workdirs and from other systems' files. No weights are opened."""

import collections
import dataclasses
import os
import statistics
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from etils import epath

from transformer import storage
from transformer.config.metrics import OF_THE_LOSS, REWARD, key_of
from transformer.config.schema import Config
from transformer.console import log
from transformer.corpora.languages import means
from transformer.errors import UserError, suggest
from transformer.evaluation.references import References
from transformer.evaluation.subsets import subsets_of
from transformer.runs import resume
from transformer.runs.checkpoints import Checkpoints
from transformer.runs.lineage import why_stale
from transformer.runs.metrics import read_metrics
from transformer.runs.outputs import Outputs
from transformer.runs.sweep_folder import SweepFolder
from transformer.runs.workdir import Workdir


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """One run, or with no `config` a file of translations. A run has no scores until it has finished."""

    path: epath.Path
    name: str
    config: Config | None = None
    published: dict[str, float] = dataclasses.field(default_factory=dict)
    metric: str = "bleu"  # The one that its sweep or its checkpoints go by.
    vocabulary: str = ""
    data: dict[str, str] = dataclasses.field(default_factory=dict)  # A hash of each split.
    counts: dict[str, int] = dataclasses.field(default_factory=dict)  # Of its parameters.
    logged: list[dict[str, float]] = dataclasses.field(default_factory=list)
    is_finished: bool = True
    has_diverged: bool = False
    why_stale: str = ""
    scores: dict[str, Any] = dataclasses.field(default_factory=dict)
    subsets: dict[str, dict[str, Any]] = dataclasses.field(
        default_factory=dict
    )  # The scores of each set and direction.
    subset: str = ""  # The one that is compared, if not the first set.
    valid_scores: dict[str, Any] = dataclasses.field(default_factory=dict)  # The curves end in these.
    outputs: Outputs | None = None  # None for a language model, and for a mean over directions.

    @property
    def seed(self) -> int | None:
        return self.config.seed if self.config else None

    @property
    def settings(self) -> dict[str, Any]:
        """The same for runs that differ only in their seed. Each of a group's `options` is a key."""
        values = resume.meaning(self.config) if self.config else {}
        values.pop("seed", None)
        for key in [key for key in values if key.endswith(".options")]:
            values |= {f"{key}.{name}": value for name, value in values.pop(key).items()}
        return values

    def padded_tokens(self, step: float) -> int:
        """How many the run has trained on by this step. Those of samples are estimated from the logged steps."""
        if self.config and self.config.train.reward and self.logged:
            return round(step * statistics.fmean(line["tokens"] for line in self.logged))
        return int(step) * self.config.padded_tokens if self.config else 0

    @property
    def flops(self) -> float | None:
        return self.logged[-1].get("flops") if self.logged else None

    @property
    def minutes(self) -> float:
        """Spent on training steps, by the logged speeds. A line's tokens stand for those of the steps before it."""
        before = [0, *(line["step"] for line in self.logged)]
        windows = zip(self.logged, before, strict=False)
        return sum((line["step"] - last) * line["tokens"] / line["tokens_per_second"] for line, last in windows) / 60

    def has_the_text_of(self, other: "Record", split: str) -> bool:
        if self.outputs and other.outputs:
            return self.outputs.references.streams == other.outputs.references.streams
        return not (self.outputs or other.outputs) and self.data.get(split) == other.data.get(split)

    def against(self, references: References) -> "Record":
        """With other references than it was scored against, so that only its perplexity stands."""
        if not self.outputs:
            return self
        sources = self.outputs.references.sources or references.sources
        if self.outputs.references.streams == references.streams:
            own = dataclasses.replace(self.outputs.references, sources=sources)
            return dataclasses.replace(self, outputs=Outputs(self.outputs.translations, own))
        if len(self.outputs.translations) != len(references.first):
            raise UserError(
                f"{self.path} translated {len(self.outputs.translations):,} sentences, but --reference has "
                f"{len(references.first):,}. Choose its text with --split and --set."
            )
        references = dataclasses.replace(references, sources=sources)
        scores = {key: self.scores[key] for key in OF_THE_LOSS if key in self.scores}
        return dataclasses.replace(self, scores=scores, outputs=Outputs(self.outputs.translations, references))


Groups = dict[str, list[Record]]


def read_runs(path: epath.Path, split: str, subset: str | None) -> list[Record]:
    """A workdir, or a folder of them such as a sweep's."""
    return [_read(run, entry, split, subset) for run, entry in _runs_in(path)]


def require_subset(records: Sequence[Record], subset: str | None, split: str) -> None:
    finished = [run for run in records if run.config and run.is_finished]
    if subset and finished and not any(run.scores for run in finished):
        known = dict.fromkeys(name for run in finished for name in run.subsets)
        advice = suggest(subset, known) if known else "Each has just one, so leave it out."
        raise UserError(f"No run has scored --set={subset} in data.{split}. {advice}")


def group_by_seed(records: Sequence[Record]) -> Groups:
    """Runs that differ only in their seed, under the name of the first. A name that two share becomes a path."""
    groups: dict[str, list[list[Record]]] = {}
    for record in records:
        alike = groups.setdefault(repr((sorted(record.settings.items()), record.data.get("train"))), [])
        # A second run with the same seed is a copy or a rerun, and no evidence about the noise.
        room = next((group for group in alike if all(one.seed != record.seed for one in group)), None)
        alike.append([record]) if room is None else room.append(record)
    ordered = sorted((group for alike in groups.values() for group in alike), key=lambda group: records.index(group[0]))
    uses = collections.Counter(group[0].name for group in ordered)
    return {
        group[0].name if uses[group[0].name] == 1 else _shortest_path(group[0], records): group for group in ordered
    }


def _shortest_path(record: Record, records: Sequence[Record]) -> str:
    shared = os.path.commonpath([PurePosixPath("/", str(one.path)) for one in records])
    return str(PurePosixPath("/", str(record.path)).relative_to(shared))


def _runs_in(path: epath.Path) -> Iterator[tuple[Workdir, dict[str, Any]]]:
    is_run = Workdir(path).config_file.exists()
    index = SweepFolder(path.parent if is_run else path).read_index()
    places = {folder: place for place, folder in enumerate(index["trials"])}
    folders = [path] if is_run else storage.listing(path)
    runs = [folder for folder in folders if folder.is_dir() and Workdir(folder).config_file.exists()]
    if not runs:
        raise UserError(
            f"{path} is not a workdir, and holds none. "
            "Name a folder that `train` or `sweep` has written, or a file of translations."
        )
    if not is_run and len(runs) < len(places):
        log.info(f"{len(runs)} of the {len(places)} trials in {path} have started.")
    for folder in sorted(runs, key=lambda folder: (places.get(folder.name, len(places)), folder.name)):
        default = {"name": folder.name} | ({"metric": index["metric"]} if "metric" in index else {})
        yield Workdir(folder), default | index["trials"].get(folder.name, {})


def _read(run: Workdir, entry: dict[str, Any], split: str, wanted: str | None) -> Record:
    config, vocabulary, starts = run.read_config(), run.read_tokenizer(), run.read_provenance()
    results = storage.read_json(run.results_file) if run.results_file.exists() else {}
    results = {"diverged": True} if results.get("diverged") else results  # Its scores would only swamp the others.
    headline = results.get(split, {})
    subsets = dict(subsets_of(headline))
    for one in (headline, *subsets.values()):  # A learned metric is compared only with the same model's.
        one |= {name: one[key_of(name)] for name in config.train.all_metrics if key_of(name) in one}
    first_set = next(iter(headline.get("sets", {})), "")
    subset = _subset_named(wanted, subsets, first_set, config) if wanted else ""
    scores = {} if subset is None else subsets.get(subset, headline)
    stem = ".".join(filter(None, (split, subset or first_set)))
    language = scores.get("language", config.data.target_language)
    usual = "bleu" if config.train.best_by == "loss" else config.train.best_by
    entry = entry | {"metric": REWARD} if config.data.task == "prompts" else entry
    return Record(
        path=run.path,
        name=entry["name"],
        published=entry.get("published", {}),
        metric=entry.get("metric", usual) if config.translates or entry.get("metric") in OF_THE_LOSS else "loss",
        config=config,
        vocabulary=vocabulary.sha256,
        data=starts[-1]["data"] if starts else {},
        counts=Checkpoints(run, config, vocabulary).count_parameters(),
        logged=read_metrics(run),
        is_finished=bool(results),
        has_diverged="diverged" in results,
        why_stale=why_stale(run),
        scores=scores,
        subsets=subsets,
        subset=subset or "",
        valid_scores=dict(subsets_of(results.get("valid", {}))).get(subset or "", results.get("valid", {})),
        outputs=Outputs.read(run.translations, stem, language) if scores and "directions" not in scores else None,
    )


def _subset_named(wanted: str, subsets: dict[str, Any], first_set: str, config: Config) -> str | None:
    """A direction alone is the first set's. A run in just that direction has it too, as a whole."""
    for name in subsets:
        if name.casefold() in (wanted.casefold(), f"{first_set}.{wanted}".casefold()):
            return name
    name, _, direction = wanted.rpartition(".")
    source, _, target = direction.partition("-")
    data = config.data
    is_its_own = not data.directions and means(source, data.source_language) and means(target, data.target_language)
    return name if is_its_own and (not name or name in subsets) else None
