"""`transformer.compare`: sets runs beside a baseline, and says which differences are more than noise."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from transformer import storage
from transformer.config import fields
from transformer.config.metrics import OF_THE_LOSS, REWARD, TITLES, key_of, metric_names, title_of
from transformer.console import log
from transformer.errors import UserError, suggest
from transformer.evaluation.metrics import remembering, scorer_of
from transformer.evaluation.references import read_references, read_system
from transformer.evaluation.scorers import Scorer
from transformer.experiments import tables
from transformer.experiments.records import Groups, Record, group_by_seed, read_runs, require_subset
from transformer.experiments.scaling import fit_variants
from transformer.experiments.significance import Significance
from transformer.plugins import LEARNED_METRICS
from transformer.runs.outputs import Outputs
from transformer.storage import Location

if TYPE_CHECKING:
    from transformer.plots.figures import Picture

_CURVES = {"loss": "Training loss", "valid_perplexity": "Validation perplexity"}
_ONLY_KEPT = (*OF_THE_LOSS, REWARD)  # Translations do not give these.
_OF_EACH_METRIC = ("score", "score_sd", "interval", "difference", "p_test_set", "p_seeds", "p_corrected")


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """`rows` has a dictionary for each set of runs that differ only in their seed. A notebook shows it as a table."""

    split: str
    set: str | None
    metric: str
    baseline: str
    rows: list[dict[str, Any]]
    warnings: list[str]
    metrics: dict[str, str | None]  # Each with its signature, if it has one.
    scaling: list[dict[str, Any]] | None
    _groups: Groups
    _may_score: bool

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def table(
        self, format: str = "text", *, columns: Sequence[str] = (), names: Mapping[str, str] | None = None
    ) -> str:
        """As text, markdown, latex, paper, csv, json or html. `names` gives rows other names."""
        return tables.render(self.to_dict(), format, columns, names or {})

    def curves(self) -> "Picture":
        """A Matplotlib figure: every run's losses and validation score against its training tokens.

        A ring marks the finished run's score, which is of the weights that `decode.checkpoint` names.
        With `scaling`, it is the loss against compute instead.
        """
        from transformer.plots.curves import Curve, draw_curves
        from transformer.plots.scaling import draw_scaling

        if self.scaling:
            return draw_scaling(self.scaling, f"{'Validation' if self.split == 'valid' else 'Test'} {self.metric}")
        runs = [(name, run) for name, group in self._groups.items() for run in group]
        by_flops = all(run.flops for _, run in runs if run.logged) and any(
            run.config and run.config.train.flops for _, run in runs
        )
        is_logged = any(f"valid_{key_of(self.metric)}" in line for _, run in runs for line in run.logged)
        score = key_of(self.metric) if is_logged and self.metric not in OF_THE_LOSS else "bleu"
        panels: dict[str, list[Curve]] = {}

        def spent(run: Record, line: dict[str, float]) -> float:
            return line.get("flops", 0) / 1e12 if by_flops else run.padded_tokens(line["step"]) / 1e6

        for key, title in (_CURVES | {f"valid_{score}": f"Validation {title_of(score)}"}).items():
            for name, run in runs:
                column = f"{key}/{run.subset}" if run.subset and key != "loss" else key
                if logged := [line for line in run.logged if column in line]:
                    x, y = [spent(run, line) for line in logged], [line[column] for line in logged]
                    has_ring = key == f"valid_{score}" and score in run.valid_scores
                    final = (spent(run, run.logged[-1]), run.valid_scores[score]) if has_ring else None
                    label = name + " (diverged)" * run.has_diverged
                    panels.setdefault(title, []).append(Curve(label, x, y, final, run.has_diverged))
        if not panels:
            raise UserError("No run has logged a step yet, so there is no curve to draw.")
        x_label = "Training TFLOPs" if by_flops else "Millions of training tokens"
        return draw_curves(panels, x_label, logarithmic=[_CURVES["valid_perplexity"]])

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
    metric: str | Sequence[str] | None = None,
    set: str | None = None,
    references: Location | Sequence[Location] = (),
    source: Location | None = None,
    target_language: str | None = None,
    scaling: bool = False,
    by: str | Sequence[str] = (),
) -> Comparison:
    """Compares runs, those in a sweep's folder, and files of translations. `baseline` is a row's name or a path.

    With `scaling`, it fits each variant's loss against compute. `by` has the keys whose values make a variant.
    """
    split = fields.convert(Literal["valid", "test"], split, "--split")
    records = _read(_each(workdirs), split, set, _each(references), source, target_language)
    records, left_out = _without_stale(records, baseline)
    require_subset(records, set, split)
    is_unscored = not any(run.scores or run.outputs or run.has_diverged for run in records)
    if all(run.is_finished for run in records) and is_unscored:
        remedy = "Sweep again with --config.sweep.test=true, or train" if split == "test" else "Train"
        raise UserError(f"No run has scored data.{split}. {remedy} with that key set.{_if_imported(records)}")
    usual = "loss" if scaling else next((run.metric for run in records if run.config), "bleu")
    name, *_ = names = _metrics_named(fields.convert(str, metric or usual, "--metric"), records)
    # A researcher's code, or a learned metric's model, runs only when the caller names it.
    scorers = {one: _scorer(one) for one in names if one not in _ONLY_KEPT and (metric or one in TITLES)}
    groups = group_by_seed([_scored(run, scorers) for run in records])

    settings = [runs[0].settings for runs in groups.values() if runs[0].config]
    every_key = dict.fromkeys(key for one in settings for key in one)
    keys = [key for key in every_key if any(one.get(key) != settings[0].get(key) for one in settings)]
    if by and not scaling:
        raise UserError("--by says which keys make a variant, for --scaling. Add that, or leave it out.")
    fits, doubts = fit_variants(groups, keys, name, by, baseline) if scaling else (None, [])
    first = _find(groups, None if fits else baseline)
    tests = {one: Significance(groups, first, one, split, scorers.get(one)) for one in names}
    each = {one: test.rows(keys) for one, test in tests.items()}
    rows = [
        row | {"metrics": {one: {key: each[one][n][key] for key in _OF_EACH_METRIC} for one in names}}
        for n, row in enumerate(each[name])
    ]
    records = [run for runs in groups.values() for run in runs]
    warnings = left_out + _warnings(records, groups[first], name, split) + doubts
    for warning in warnings:
        log.warning(warning)
    signatures = {one: test.signature() for one, test in tests.items()}
    return Comparison(split, set, name, first, rows, warnings, signatures, fits, groups, name in scorers)


def _each(paths: Location | Sequence[Location]) -> Sequence[Location]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths


def _read(
    paths: Sequence[Location],
    split: str,
    subset: str | None,
    given: Sequence[Location],
    source: Location | None,
    language: str | None,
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
    if source and references:
        references = dataclasses.replace(references, sources=read_system(source, references, "the reference"))

    def of_path(path: Any) -> list[Record]:
        if path in runs:
            return [run.against(references) if (given or source) and references else run for run in runs[path]]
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


def _metrics_named(value: str, records: Sequence[Record]) -> list[str]:
    """A learned metric with no model is the one that the runs were trained with."""
    kept = {key_of(name): name for run in records[::-1] if run.config for name in run.config.train.all_metrics}
    named = (kept.get(one.lower(), one) if one.lower() in LEARNED_METRICS else one for one in fields.listed(value))
    return metric_names(",".join(named), "--metric", _ONLY_KEPT)


def _scorer(metric: str) -> Callable[[str], Scorer]:
    return functools.cache(lambda language: remembering(scorer_of(metric, language)))


def _scored(run: Record, scorers: Mapping[str, Callable[[str], Scorer]]) -> Record:
    """From its translations, where it did not keep a metric."""
    if not run.outputs:
        return run
    language, lacking = run.outputs.references.language, [one for one in scorers if one not in run.scores]
    return dataclasses.replace(
        run, scores=run.scores | {one: scorers[one](language).score(*run.outputs) for one in lacking}
    )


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
    finished = [run for run in records if run.is_finished and not run.has_diverged]
    faults = {
        f"These were scored on different text (data.{split}) than {first.path}, so their scores do not compare with "
        "its, and are not tested against it": [run for run in scored if not run.has_the_text_of(first, split)],
        f"These and {trained[0].path if trained else ''} have different vocabularies, so their perplexities do not "
        "compare": [run for run in trained if run.vocabulary != trained[0].vocabulary],
        f"These have another train.reward than {first.path}, so their rewards do not compare with its": [
            run
            for run in trained
            if metric == REWARD and run.settings["train.reward"] != first.settings.get("train.reward")
        ],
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
