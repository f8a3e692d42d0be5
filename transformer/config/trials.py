"""A sweep as a config file states it: named trials, grids, zipped lists and seeds."""

import copy
import dataclasses
import hashlib
import itertools
import math
import os
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ml_collections import ConfigDict

from transformer.config import fields
from transformer.config.loading import override
from transformer.config.schema import SweepConfig
from transformer.errors import UserError, suggest

MOST_TRIALS = 10_000
_LONGEST_FOLDER = 100
_SIBLING = "trial:"


@dataclasses.dataclass(frozen=True)
class Change:
    """What a trial changes in the config, and the figures that someone has published for it."""

    name: str
    overrides: dict[str, Any]
    published: dict[str, float]


def trial(
    name: str, overrides: Mapping[str, Any] | None = None, published: Mapping[str, float] | None = None
) -> list[Change]:
    """One named trial, in a list, so that `+` joins it to others. `published` may give `bleu` and `perplexity`."""
    for key in published or {}:
        fields.convert(Literal["bleu", "perplexity"], key, "A published figure's name")
    figures = {key.lower(): fields.convert(float, value, key) for key, value in (published or {}).items()}
    return [Change(str(name), {str(key): value for key, value in (overrides or {}).items()}, figures)]


def zipped(values: Mapping[str, Sequence[Any]]) -> list[Change]:
    """The first value of every key, then the second of every key, and so on."""
    for key, listed in values.items():
        if isinstance(listed, str) or not hasattr(listed, "__len__") or not len(listed):
            raise UserError(f"A sweep needs a list of values for {key}, not {listed!r}.")
    if len({len(listed) for listed in values.values()}) > 1:
        lengths = ", ".join(f"{key} has {len(listed)}" for key, listed in values.items())
        raise UserError(f"Zipped lists must be of one length, but {lengths}.")
    rows = (dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True))
    return [Change(",".join(itertools.starmap(_named, row.items())), row, {}) for row in rows]


def _named(key: str, value: Any) -> str:
    is_a_budget = key == "train.flops" and isinstance(value, int | float)
    return f"{key.rpartition('.')[2]}={f'{value:g}'.replace('e+', 'e') if is_a_budget else value}"


def grid(*axes: Mapping[str, Sequence[Any]] | list[Change]) -> list[Change]:
    """Every combination. A list of trials is one axis, and each key of a dictionary is one."""
    lists: list[list[Change]] = []
    for axis in axes:
        lists += [zipped({key: values}) for key, values in axis.items()] if isinstance(axis, Mapping) else [axis]
    _require_few(math.prod(map(len, lists)))
    return [
        Change(",".join(part.name for part in parts), {k: v for part in parts for k, v in part.overrides.items()}, {})
        for parts in itertools.product(*lists)
    ]


def random_search(count: int, values: Mapping[str, Any], seed: int = 0) -> list[Change]:
    """A key takes one of a list's values, or a number between a tuple's two, evenly on a logarithmic scale.

    A larger `count` keeps the earlier trials.
    """
    _require_few(count)
    rng = random.Random(seed)

    def draw(key: str, given: Any) -> Any:
        if isinstance(given, list) and given:
            return given[int(rng.random() * len(given))]
        is_range = isinstance(given, tuple) and len(given) == 2 and all(isinstance(end, int | float) for end in given)
        if not is_range or not 0 < given[0] < given[1]:
            raise UserError(f"A random search needs a list for {key}, or a tuple (low, high) above 0, not {given!r}.")
        value = given[0] * (given[1] / given[0]) ** rng.random()
        return round(value) if all(isinstance(end, int) for end in given) else float(f"{value:.3g}")

    drawn = (zipped({key: [draw(key, given)] for key, given in values.items()}) for _ in range(count))
    return list({change.name: change for (change,) in drawn}.values())


class Trial(NamedTuple):
    """One run of a sweep."""

    number: int
    change: Change
    name: str
    config: ConfigDict
    needs: dict[str, str]  # The workdirs of the trials that it starts or learns from, by their names.

    def waits_for(self, others: Sequence["Trial"]) -> bool:
        return bool(self.needs) and any(other.name in self.needs for other in others)

    @property
    def folder(self) -> str:
        """From the name alone, so that adding a trial moves no other."""
        safe = re.sub(r"^[.-]|[^\w.,=+-]", "_", self.name)[:_LONGEST_FOLDER]
        return safe if safe == self.name else f"{safe}-{hashlib.sha256(self.name.encode()).hexdigest()[:6]}"


def sweep_settings(config: ConfigDict) -> SweepConfig:
    values = dict(config.get("sweep", {}))
    return fields.build(SweepConfig, {key: value for key, value in values.items() if key != "trials"}, "sweep.")


def expand(config: ConfigDict, folder: str | os.PathLike[str] = ".") -> list[Trial]:
    """Every trial with each seed, for a sweep in `folder`. All have the first seed before any has the second."""
    settings, changes = sweep_settings(config), config.get("sweep", {}).get("trials") or []
    if not isinstance(changes, Sequence) or not all(isinstance(change, Change) for change in changes):
        raise UserError(
            "sweep.trials must be made of transformer.trial, grid, zipped and random_search, joined with +."
        )
    if not changes and not settings.seeds:
        raise UserError("This config has no sweep. Set sweep.trials in its file, or --config.sweep.seeds=0,1,2.")
    _require_few(len(changes) * max(len(settings.seeds), 1))
    trials: list[Trial] = []
    earlier: dict[int, dict[str, Trial]] = {}
    for seed, change in itertools.product(settings.seeds or [config.seed], changes or trial("base")):
        if settings.seeds and "seed" in change.overrides:
            raise UserError(f"The trial {change.name} sets seed, and so does sweep.seeds. Keep one of them.")
        own = copy.deepcopy(config.to_dict() | {"sweep": {}})
        name = change.name + f",seed={seed}" * (seed != config.seed)
        trials.append(Trial(len(trials), change, name, ConfigDict(own, type_safe=False), {}))
        try:
            # data.test stays named, since a holdout or drop_overlap must still keep it out of training.
            override(trials[-1].config, {"seed": seed, "train.score_test": settings.test} | change.overrides)
            _locate_siblings(trials[-1], earlier.setdefault(seed, {}), folder)
        except UserError as error:
            raise UserError(f"In the trial {name}: {error}") from None
        earlier[seed][change.name] = trials[-1]
    _require_own_folders(trials)
    return trials


def choose(trials: list[Trial], wanted: Sequence[str | int] | None) -> list[Trial]:
    """By number or by name. Without a choice, all."""
    known = {key: one for one in trials for key in (one.name, str(one.number))}
    for key in wanted or ():
        if str(key) not in known:
            raise UserError(
                f"There is no trial {key!r}. Give a number from 0 to {len(trials) - 1}, or a name from --list."
            )
    numbers = dict.fromkeys(known[str(key)].number for key in wanted or ())
    return [trials[number] for number in numbers] or trials


def chains(trials: Sequence[Trial]) -> list[list[Trial]]:
    """Groups that can run side by side. A trial is in the group of those that it needs, and after them."""
    groups: list[list[Trial]] = []
    for one in sorted(trials, key=lambda one: one.number if one.needs else -1):
        needed = [group for group in groups if one.waits_for(group)] if one.needs else []
        for group in needed:
            groups.remove(group)
        # The longest comes first, so that it starts at once.
        groups.insert(0 if needed else len(groups), [*itertools.chain(*needed), one])
    return groups


def _locate_siblings(one: Trial, earlier: Mapping[str, Trial], folder: str | os.PathLike[str]) -> None:
    """Turns each trial:NAME into that trial's workdir."""

    def located(value: str) -> str:
        if not value.startswith(_SIBLING):
            return value
        name, checkpoint = fields.run_and_checkpoint(value.removeprefix(_SIBLING))
        if name not in earlier:
            raise UserError(f"{value} must name a trial that comes before it. {suggest(name, earlier) * bool(earlier)}")
        workdir = one.needs[earlier[name].name] = f"{folder}/{earlier[name].folder}"
        return f"{workdir}@{checkpoint}" if checkpoint else workdir

    train = one.config.train
    if parent := fields.convert(str, train.get("init_from", ""), "train.init_from"):
        train.init_from = located(parent)
    if _SIBLING in (teachers := fields.convert(str, train.get("teacher", ""), "train.teacher")):
        train.teacher = ",".join(map(located, fields.listed_runs(teachers)))


def _require_few(count: int) -> None:
    if count > MOST_TRIALS:
        raise UserError(f"This sweep has {count:,} trials, and the limit is {MOST_TRIALS:,}. Split it.")


def _require_own_folders(trials: list[Trial]) -> None:
    taken = {"", "logs", "sweep.json"}
    for one in trials:
        if not one.name.strip() or one.folder.casefold() in taken:
            raise UserError(f"The name {one.name!r} of trial {one.number} is empty or taken. Each needs its own.")
        if one.name.isdecimal():
            raise UserError(f"The name {one.name!r} would be taken for a trial's number. Put a letter in it.")
        taken.add(one.folder.casefold())
