"""`transformer.compare`: sets runs beside a baseline, and says which differences are more than noise."""

import dataclasses
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from transformer import storage
from transformer.config import fields, schema
from transformer.config.metrics import TITLES
from transformer.console import log
from transformer.errors import UserError, suggest
from transformer.evaluation.metrics import scorer_of
from transformer.evaluation.references import read_references, read_system
from transformer.experiments import tables
from transformer.experiments.records import Groups, Record, group_by_seed, read_runs, require_subset
from transformer.experiments.significance import Significance
from transformer.plugins import is_plugin
from transformer.runs.outputs import Outputs
from transformer.storage import Location

if TYPE_CHECKING:
    from transformer.plots.figures import Picture

_CURVES = {"loss": "Training loss", "valid_perplexity": "Validation perplexity"}


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """`rows` has a dictionary for each set of runs that differ only in their seed. A notebook shows it as a table."""

    split: str
    set: str | None
    metric: str
    baseline: str
    rows: list[dict[str, Any]]
    warnings: list[str]
    _groups: Groups
    _may_score: bool

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def table(self, format: str = "text") -> str:
        """As text, markdown, latex, csv, json or html."""
        return tables.render(self.to_dict(), format)

    def curves(self) -> "Picture":
        """A Matplotlib figure: every run's losses and validation score against its training tokens.

        A ring marks the finished run's score, which is of the weights that `decode.checkpoint` names.
        """
        from transformer.plots.curves import Curve, draw_curves

        runs = [(name, run) for name, group in self._groups.items() for run in group]
        is_logged = any(f"valid_{self.metric}" in line for _, run in runs for line in run.logged)
        score = self.metric if is_logged else "bleu"
        panels: dict[str, list[Curve]] = {}
        for key, title in (_CURVES | {f"valid_{score}": f"Validation {TITLES.get(score, score)}"}).items():
            for name, run in runs:
                column = f"{key}/{run.subset}" if run.subset and key != "loss" else key
                if logged := [line for line in run.logged if column in line]:
                    x, y = [run.padded_tokens(line["step"]) / 1e6 for line in logged], [line[column] for line in logged]
                    has_ring = key == f"valid_{score}" and score in run.valid_scores
                    final = (
                        (run.padded_tokens(run.logged[-1]["step"]) / 1e6, run.valid_scores[score]) if has_ring else None
                    )
                    panels.setdefault(title, []).append(Curve(name, x, y, final))
        if not panels:
            raise UserError("No run has logged a step yet, so there is no curve to draw.")
        return draw_curves(panels, "Millions of training tokens", logarithmic=[_CURVES["valid_perplexity"]])

    def page(self) -> str:
        """One HTML file that needs no network: the table, the curves, scores by length, and the sentences."""
        from transformer.experiments.analysis import analyse
        from transformer.plots.comparison import comparison_page

        has_curves = any(run.logged for runs in self._groups.values() for run in runs)
        firsts = {name: next((run for run in runs if run.outputs), runs[0]) for name, runs in self._groups.items()}
        systems = {name: run.outputs for name, run in {self.baseline: firsts[self.baseline], **firsts}.items()}
        analysis = analyse(systems, self.metric if self._may_score else "chrf")
        return comparison_page(self.table("html"), self.warnings, self.curves() if has_curves else None, analysis)

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return self.table("html")


@storage.explaining_denial()
def compare(
    workdirs: Location | Sequence[Location],
    *,
    split: str = "valid",
    baseline: Location | None = None,
    metric: str | None = None,
    set: str | None = None,
    references: Location | Sequence[Location] = (),
    target_language: str | None = None,
) -> Comparison:
    """Compares runs, those in a sweep's folder, and files of translations. `baseline` is a row's name or a path."""
    split = fields.convert(Literal["valid", "test"], split, "--split")
    records, left_out = _without_stale(_read(_each(workdirs), split, set, _each(references), target_language), baseline)
    require_subset(records, set, split)
    if all(run.is_finished for run in records) and not any(run.scores or run.outputs for run in records):
        remedy = "Sweep again with --config.sweep.test=true, or train" if split == "test" else "Train"
        raise UserError(f"No run has scored data.{split}. {remedy} with that key set.{_if_imported(records)}")
    name = fields.convert(schema.Metric, metric or next((r.metric for r in records if r.config), "bleu"), "--metric")
    may_score = bool(metric) or not is_plugin(name)  # A researcher's code runs only when the caller names it.
    records = [_scored(run, name) if may_score else run for run in records]

    groups = group_by_seed(records)
    significance = Significance(groups, _find(groups, baseline), name, split, may_score)
    settings = [runs[0].settings for runs in groups.values() if runs[0].config]
    every_key = dict.fromkeys(key for one in settings for key in one)
    keys = [key for key in every_key if any(one.get(key) != settings[0].get(key) for one in settings)]
    rows = [significance.row(row, keys) for row in groups]
    warnings = left_out + _warnings(records, groups[significance.baseline], name, split)
    for warning in warnings:
        log.warning(warning)
    return Comparison(split, set, name, significance.baseline, rows, warnings, groups, may_score)


def _each(paths: Location | Sequence[Location]) -> Sequence[Location]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths


def _read(
    paths: Sequence[Location], split: str, subset: str | None, given: Sequence[Location], language: str | None
) -> list[Record]:
    """Files are scored against the given references, or else against the first run's."""
    located = dict.fromkeys(map(storage.locate, paths))
    if not located:
        raise UserError("Name at least one workdir, or a sweep's folder.")
    runs = {path: read_runs(path, split, subset) for path in located if path.is_dir() or not path.exists()}
    first = next((run for group in runs.values() for run in group if run.outputs), None)
    references = first.outputs.references if first and first.outputs else None
    if given:
        own = read_references(given, language or (references.language if references else ""))
        is_same_text = references is not None and len(references.first) == len(own.first)
        references = dataclasses.replace(own, sources=references.sources) if references and is_same_text else own

    def of_path(path: Any) -> list[Record]:
        if path in runs:
            return [run.against(references) if given and references else run for run in runs[path]]
        if references is None:
            raise UserError(f"{path} needs --reference, or a finished run beside it (for a multilingual one, --set).")
        lines = read_system(path, references, given[0] if given else f"data.{split} of {first and first.path}")
        return [Record(path, path.name, outputs=Outputs(lines, references))]

    return list({str(run.path): run for path in located for run in of_path(path)}.values())


def _without_stale(records: list[Record], baseline: Location | None) -> tuple[list[Record], list[str]]:
    """The others, and a warning for each that is left out."""
    fresh, stale = [run for run in records if not run.why_stale], [run for run in records if run.why_stale]
    warnings = [f"{run.path} is stale and is left out: {run.why_stale}. Run the sweep again." for run in stale]
    if not fresh or (baseline and _is_among(baseline, stale) and not _is_among(baseline, fresh)):
        raise UserError(" ".join(warnings))
    return fresh, warnings


def _is_among(baseline: Location, runs: list[Record]) -> bool:
    return any(baseline in (run.name, run.path.name) or storage.locate(baseline) == run.path for run in runs)


def _scored(run: Record, metric: str) -> Record:
    """From its translations, where it did not keep this metric."""
    if metric in run.scores or not run.outputs:
        return run
    score = scorer_of(metric, run.outputs.references.language).score(*run.outputs)
    return dataclasses.replace(run, scores=run.scores | {metric: score})


def _find(groups: Groups, baseline: Location | None) -> str:
    if baseline is None or baseline in groups:
        return str(baseline or next(iter(groups)))
    for name, runs in groups.items():
        if _is_among(baseline, runs):
            return name
    raise UserError(f"--baseline ({baseline}) is none of the runs compared. {suggest(str(baseline), groups)}")


def _warnings(records: list[Record], baseline: list[Record], metric: str, split: str) -> list[str]:
    scored = [run for run in (*baseline, *records) if run.scores]
    first, trained = scored[0] if scored else records[0], [run for run in scored if run.config]
    finished = [run for run in records if run.is_finished]
    faults = {
        f"These were scored on different text (data.{split}) than {first.path}, so their scores do not compare with "
        "its, and are not tested against it": [run for run in scored if not run.has_the_text_of(first, split)],
        f"These and {trained[0].path if trained else ''} have different vocabularies, so their perplexities do not "
        "compare": [run for run in trained if run.vocabulary != trained[0].vocabulary],
        "These have not finished, so they have curves but no scores": [run for run in records if not run.is_finished],
        f"These did not score data.{split}, or not that set of it": [run for run in finished if not run.scores],
        f"These did not keep {metric} (for a mean of directions, choose one with --set)": [
            run for run in trained if metric not in run.scores and "bleu" in run.scores
        ],
    }
    warnings = [
        f"{fault}: {'; '.join(dict.fromkeys(str(run.path) for run in runs))}." for fault, runs in faults.items() if runs
    ]
    return warnings + list(filter(None, [_if_imported(records).strip()]))


def _if_imported(records: list[Record]) -> str:
    remedy = " To score an imported or saved model, train --config=finetune from it with --config.train.steps=0."
    return remedy if any(run.config and run.config.has_only_weights for run in records) else ""
