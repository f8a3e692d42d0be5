"""A comparison's rows: each group's mean scores, and whether they differ from the baseline's by more than noise."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from transformer.config.metrics import LEVEL
from transformer.evaluation.scorers import Scorer
from transformer.evaluation.significance import bootstrap, holm, seed_p
from transformer.experiments.records import Groups, Record


@dataclasses.dataclass(frozen=True)
class Significance:
    groups: Groups
    baseline: str
    metric: str
    split: str
    scorer: Callable[[str], Scorer] | None  # For a language, if the metric can be computed from translations.

    def rows(self, keys: list[str]) -> list[dict[str, Any]]:
        """`p_corrected` is the larger of a row's two, corrected for the number of rows that are tested."""
        rows = [self._row(name, keys) | {"p_corrected": None} for name in self.groups]
        tested = [row for row in rows if row["exceeds"] is not None]
        largest = [max(row["p_test_set"] or 0, row["p_seeds"] or 0) for row in tested]
        for row, p in zip(tested, holm(largest), strict=True):
            row["p_corrected"] = p
        return rows

    def signature(self) -> str | None:
        outputs = next((run.outputs for run in self.groups[self.baseline] if run.outputs), None)
        if not (self.scorer and outputs):
            return None
        describe = self.scorer(outputs.references.language).signature
        return describe(outputs.references) if describe else None

    def _row(self, name: str, keys: list[str]) -> dict[str, Any]:
        runs, first, metric = self.groups[name], self.groups[name][0], self.metric
        rivals = [] if name == self.baseline else [run for run in self.groups[self.baseline] if metric in run.scores]
        each = [self._of_run(run, rivals) for run in runs]
        scores, perplexities, intervals = (_known(each, key) for key in ("score", "perplexity", "interval"))
        row = {
            "name": name,
            "settings": {key: first.settings.get(key) for key in keys},
            **(dict.fromkeys(("parameters", "non_embedding_parameters")) | first.counts),
            "diverged": sum(run.has_diverged for run in runs),
            "seeds": sum(bool(run.scores) for run in runs),
            "perplexity": statistics.mean(perplexities) if perplexities else None,
            "perplexity_sd": statistics.stdev(perplexities) if len(perplexities) > 1 else None,
            "score": statistics.mean(scores) if scores else None,
            "score_sd": statistics.stdev(scores) if len(scores) > 1 else None,
            "interval": statistics.mean(intervals) if intervals else None,
        }
        behind_the_score = [run for run in each if run["score"] is not None] or each
        cost = {key: statistics.mean(run[key] for run in behind_the_score) for key in ("slots", "minutes")}
        cost["flops"] = statistics.mean(known) if (known := _known(behind_the_score, "flops")) else None
        of_subsets = [{subset: one.get(metric) for subset, one in run.subsets.items()} for run in runs]
        sets = {
            subset: statistics.mean(found)
            for one in of_subsets
            for subset in one
            if (found := _known(of_subsets, subset))
        }
        published = first.published if self.split == "valid" and metric == first.metric else {}
        return row | self._against(each, rivals) | cost | {"sets": sets, "published": published, "runs": each}

    def _of_run(self, run: Record, rivals: list[Record]) -> dict[str, Any]:
        """It is paired with the baseline's run of the same seed, or else with its first."""
        metric, interval, p = self.metric, None, None
        comparable = (rival for rival in rivals if metric in run.scores and rival.has_the_text_of(run, self.split))
        rival = min(comparable, key=lambda rival: rival.seed != run.seed, default=None)
        if run.outputs and self.scorer:
            theirs = rival.outputs.translations if rival and rival.outputs else None
            interval, p = bootstrap(self.scorer(run.outputs.references.language), *run.outputs, theirs)
        difference = run.scores[metric] - rival.scores[metric] if rival else None
        scores = {"perplexity": run.scores.get("perplexity"), "score": run.scores.get(metric)}
        tests = {"interval": interval, "difference": difference, "p_test_set": p}
        cost = {"slots": run.padded_tokens(run.logged[-1]["step"] if run.logged else 0), "minutes": run.minutes}
        return {"workdir": str(run.path), "seed": run.seed} | scores | tests | cost | {"flops": run.flops}

    def _against(self, each: list[dict[str, Any]], rivals: list[Record]) -> dict[str, Any]:
        """The test set's p is the largest of the runs', so a difference counts only if every seed shows it."""
        if not (differences := _known(each, "difference")):
            return {"difference": None, "p_test_set": None, "p_seeds": None, "exceeds": None}
        on_same_text = {
            name: _known([run.scores for run in runs if run.has_the_text_of(rivals[0], self.split)], self.metric)
            for name, runs in self.groups.items()
        }
        scores, theirs = _known(each, "score"), on_same_text[self.baseline]
        p_values = _known(each, "p_test_set")
        gains_and_loses = len({difference > 0 for difference in differences}) > 1
        is_of_runs = each[0]["seed"] is not None and rivals[0].seed is not None  # A file has no seed.
        noises = {
            "test set": (1.0 if gains_and_loses else max(p_values)) if p_values else None,
            "seeds": seed_p(scores, theirs, list(filter(None, on_same_text.values()))) if is_of_runs else None,
        }
        tested = {noise: p for noise, p in noises.items() if p is not None}
        return {
            "difference": statistics.mean(scores) - statistics.mean(theirs),
            "p_test_set": noises["test set"],
            "p_seeds": noises["seeds"],
            "exceeds": [noise for noise, p in tested.items() if p < LEVEL] if tested else None,
        }


def _known(dictionaries: Sequence[dict[str, Any]], key: str) -> list[float]:
    return [one[key] for one in dictionaries if one.get(key) is not None]
