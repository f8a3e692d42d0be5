"""`compare --scaling`: each variant's best run at each budget, the law that they follow, and what casts doubt on it."""

import collections
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from transformer.config import fields
from transformer.errors import UserError, suggest
from transformer.evaluation.scaling_laws import Laws, fit_laws
from transformer.experiments.records import Groups

_OF_THE_BUDGET = ("train.flops", "train.steps", "optimizer.decay_steps", "train.eval_every", "train.checkpoint_every")
_OF_THE_SIZE = ("d_model", "num_encoder_layers", "num_decoder_layers")
_FOLLOWING_THE_SIZE = ("d_ff", "num_heads", "num_kv_heads", "d_k", "d_v")
_OF_THE_OPTIMIZER = ("learning_rate", "weight_decay", "warmup_steps", "beta1", "beta2", "epsilon", "clip_norm")
_TUNED = (
    *(f"model.{key}" for key in (*_OF_THE_SIZE, "dropout")),
    *(f"optimizer.{key}" for key in _OF_THE_OPTIMIZER),
    "train.batch_tokens",
)
_NOT_OF_A_VARIANT = {*_OF_THE_BUDGET, *_TUNED, *(f"model.{key}" for key in _FOLLOWING_THE_SIZE)}
_SAME_BUDGET = 1.05
_FEWEST_BUDGETS = 3
_WIDEST = math.log(100)  # An interval beyond this factor says nothing.


class Point(NamedTuple):
    """A row of the comparison. One that diverged was tried too, and has an infinite loss."""

    name: str
    settings: dict[str, Any]
    flops: float
    loss: float


Budgets = list[list[Point]]


def fit_variants(
    groups: Groups, keys: list[str], metric: str, by: str | Sequence[str], baseline: object
) -> tuple[list[dict[str, Any]], list[str]]:
    """With the baseline first, and the warnings. `keys` are those in which the runs differ."""
    if metric not in ("loss", "bits_per_byte"):
        raise UserError(f"--scaling fits a loss, and not {metric}. Leave out --metric, or use bits_per_byte.")
    chosen = fields.listed(fields.convert(str, by, "--by"))
    for key in (key for key in chosen if key not in keys):
        raise UserError(f"--by has {key}, in which the runs do not differ. {suggest(key, keys)}")
    variants = _variants(_points(groups, metric), chosen, [key for key in keys if key not in _NOT_OF_A_VARIANT])
    if baseline is not None:
        if baseline not in variants:
            raise UserError(f"With --scaling, --baseline names a variant. {suggest(str(baseline), variants)}")
        variants = {str(baseline): variants[str(baseline)]} | variants

    doubts = [
        f"{name} diverged in every trial at {tried[0].flops:.2g} FLOPs, and the fit leaves that budget out."
        for name, budgets in variants.items()
        for tried in budgets
        if not _has_a_loss(tried)
    ]
    doubts += ["All the runs are of one variant. --by names the keys that tell yours apart."] * (len(variants) == 1)
    variants = {name: list(filter(_has_a_loss, budgets)) for name, budgets in variants.items()}
    best = {name: [min(tried, key=lambda point: point.loss) for tried in budgets] for name, budgets in variants.items()}
    doubts += [doubt for name in variants for doubt in _edges(name, variants[name], best[name])] + _unequal(variants)
    series = {name: _described(name, variants[name], best[name]) for name in variants}
    points = {name: np.array([(one.flops, one.loss) for one in own]) for name, own in best.items()}
    unfit = {name: fault for name in variants if (fault := _why_unfit(points[name]))}
    doubts += [f"The points of {name} cannot support a fit: {fault}." for name, fault in unfit.items()]
    if usable := {name: own for name, own in points.items() if name not in unfit}:
        laws = fit_laws(list(usable.values()))
        for number, name in enumerate(usable):
            series[name] |= dict(zip(("floor", "scale", "exponent"), laws.of(number), strict=True))
        for name, error in _errors_at_the_largest(usable).items():
            series[name]["prediction_error"] = error
        if next(iter(variants)) in usable:
            doubts += _add_multipliers(series, usable, laws)
    return list(series.values()), doubts


def _points(groups: Groups, metric: str) -> list[Point]:
    points = []
    for name, runs in groups.items():
        if ended := [run for run in runs if run.config and (run.has_diverged or metric in run.scores)]:
            first: Any = ended[0]
            if not (first.flops or first.has_diverged):
                raise UserError(f"{first.path} has no record of its FLOPs, so --scaling cannot place it. Leave it out.")
            per_step = (first.flops or 0) / first.logged[-1]["step"] if first.logged else 0
            flops = (
                (first.config.train.flops or per_step * first.config.train.steps) if first.has_diverged else first.flops
            )
            loss = statistics.fmean(run.scores.get(metric, math.inf) for run in ended)
            points.append(Point(name, first.settings, flops, loss))
    if not _has_a_loss(points):
        raise UserError(f"No run has finished with a {metric}, so there is nothing to fit.")
    return points


def _variants(points: list[Point], chosen: Sequence[str], usual: Sequence[str]) -> dict[str, Budgets]:
    """Each is named by what its rows' names share, and the others' lack.

    Heads and d_ff grow with the model, so they make a variant only where one size has several shapes.
    """
    alike = collections.defaultdict[str, list[Point]](list)
    shapes = collections.defaultdict[object, dict[object, int]](dict)
    for point in points:
        size, shape = ([point.settings[f"model.{key}"] for key in keys] for keys in (_OF_THE_SIZE, _FOLLOWING_THE_SIZE))
        values = [f"{key.rpartition('.')[2]}={point.settings.get(key)}" for key in chosen or usual]
        of_its_size = shapes[*values, *size]
        if (number := of_its_size.setdefault(tuple(shape), len(of_its_size))) and not chosen:
            values.append(f"shape={number + 1}")
        alike[",".join(values) or "base"].append(point)

    def shared(own: list[Point]) -> list[str]:
        return [part for part in own[0].name.split(",") if all(part in one.name.split(",") for one in own)]

    names = [",".join(part for part in shared(own) if part not in shared(points)) for own in alike.values()]
    names = names if all(names) and len(set(names)) == len(names) else list(alike)
    return {name: _by_budget(own) for name, own in zip(names, alike.values(), strict=True)}


def _by_budget(points: list[Point]) -> Budgets:
    budgets: Budgets = []
    for point in sorted(points, key=lambda point: point.flops):
        if not budgets or point.flops > _SAME_BUDGET * budgets[-1][0].flops:
            budgets.append([])
        budgets[-1].append(point)
    return budgets


def _has_a_loss(tried: list[Point]) -> bool:
    return any(math.isfinite(point.loss) for point in tried)


def _described(name: str, budgets: Budgets, best: list[Point]) -> dict[str, Any]:
    unknown = ("floor", "scale", "exponent", "multiplier", "multiplier_interval", "at_loss", "prediction_error")
    points = [
        {"flops": one.flops, "loss": one.loss, "best": one.name}
        | {"others": [other.loss if math.isfinite(other.loss) else None for other in tried if other is not one]}
        for one, tried in zip(best, budgets, strict=True)
    ]
    return {"name": name, **dict.fromkeys(unknown), "points": points}


def _why_unfit(points: np.ndarray) -> str:
    if len(points) < _FEWEST_BUDGETS:
        return f"it has {len(points)} of the {_FEWEST_BUDGETS} budgets that one needs"
    compute, loss = np.log(points.T)
    return "its loss does not fall as the compute grows" if np.polyfit(compute, loss, 1)[0] >= 0 else ""


def _add_multipliers(series: dict[str, Any], points: dict[str, np.ndarray], laws: Laws) -> list[str]:
    """Each is read in the middle of the losses that both it and the baseline have reached."""
    (baseline, theirs), doubts = next(iter(points.items())), []
    series[baseline] |= {"multiplier": 1.0, "multiplier_interval": [1.0, 1.0]}
    for number, (name, own) in list(enumerate(points.items()))[1:]:
        low, high = max(theirs[:, 1].min(), own[:, 1].min()), min(theirs[:, 1].max(), own[:, 1].max())
        middle, half = laws.log_multiplier(number, loss := float(low + high) / 2)
        if not half < _WIDEST or not abs(middle) < 2 * _WIDEST:
            doubts.append(f"The points of {name} cannot support a fit: they scatter too much. Add budgets or seeds.")
            continue
        interval = [math.exp(middle - half), math.exp(middle + half)]
        series[name] |= {"multiplier": math.exp(middle), "multiplier_interval": interval, "at_loss": loss}
        if low > high:
            doubts.append(f"{name} and {baseline} reach no loss in common, so the multiplier is extrapolated.")
    return doubts


def _errors_at_the_largest(points: dict[str, np.ndarray]) -> dict[str, float]:
    """Of a fit to the other budgets, as a share of the true loss."""
    if not (enough := {name: own for name, own in points.items() if not _why_unfit(own[:-1])}):
        return {}
    laws = fit_laws([own[:-1] for own in enough.values()])
    return {name: laws.loss(n, own[-1, 0]) / float(own[-1, 1]) - 1 for n, (name, own) in enumerate(enough.items())}


def _edges(name: str, budgets: Budgets, best: list[Point]) -> list[str]:
    places = collections.defaultdict(list)
    for key in _TUNED:
        for tried, one in zip(budgets, best, strict=True):
            values, value = {point.settings[key] for point in tried}, one.settings[key]
            if len(values) > 1 and value and value in (min(values), max(values)):
                places[key, "largest" if value == max(values) else "smallest", value].append(f"{one.flops:.2g}")
    return [
        f"The best {key} of {name} for {', '.join(at)} FLOPs is {value:g}, the {end} that was tried. "
        "It is at the edge of its grid, so try beyond it."
        for (key, end, value), at in places.items()
    ]


def _unequal(variants: dict[str, Budgets]) -> list[str]:
    tried = {name: statistics.fmean(map(len, budgets)) for name, budgets in variants.items() if budgets}
    counts = "; ".join(f"{name} {count:.3g}" for name, count in tried.items())
    doubt = f"The variants were tuned unequally, which favours the one with more trials for each budget: {counts}."
    return [doubt] * (len(set(tried.values())) > 1)
