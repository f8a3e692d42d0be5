"""`transformer.reproduce`: trains a run or a sweep again from what its workdir holds, and checks every figure."""

import contextlib
import dataclasses
import itertools
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict
from scipy import stats

from transformer import imports, storage
from transformer.config import fields
from transformer.config.loading import override
from transformer.config.schema import Config, DataConfig, MeshConfig
from transformer.console import log
from transformer.errors import UserError
from transformer.evaluation.significance import pooled_variance
from transformer.experiments.sweeping import train_to_a_result
from transformer.runs import code, resume
from transformer.runs.configs import load_config
from transformer.runs.lineage import recorded_parents
from transformer.runs.metrics import read_metrics
from transformer.runs.sweep_folder import SweepFolder
from transformer.runs.workdir import Workdir
from transformer.storage import Location
from transformer.training import programs
from transformer.training.fitting import fitted
from transformer.training.inputs import prepared

PLACES = tuple(f"data.{key}" for key in ("root", "train", "valid", "test", "synthetic", "vocabulary"))
_OTHER_RUNS = ("train.init_from", "train.teacher")
_ROUNDING = 1e-6
_NOISE_LEVEL = 0.001  # Low, since a sweep has many figures.


class Original(NamedTuple):
    run: Workdir
    config: Config
    name: str  # Its place within the new folder.
    parents: dict[str, Workdir]  # As its config names them.


@storage.explaining_denial()
def reproduce(
    original: Location, workdir: Location, *, trust_code: bool = False, moved: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Returns `agrees`, and `figures` with a verdict on each. `moved` says where files now are, by their old names."""
    originals, folder = find_originals(original, moved or {}), storage.locate(workdir)
    if folder.is_relative_to(storage.locate(original)):
        raise UserError(f"--workdir is within {original}. Name a new folder, so that the original stays as it is.")
    copies = {str(one.run): Workdir(folder / one.name) for one in originals}
    if (index := SweepFolder(original).index_file).exists():
        SweepFolder(folder).require_ours()
        storage.write_whole(SweepFolder(folder).index_file, index.read_bytes())
    with programs.sharing():
        for one in originals:
            log.info(f"Reproducing {one.run}.")
            with _with_its_code(one, trust_code), _where_it_began(one.run):
                config = _config_again(one, copies, moved or {})
                _require_same_data(one, config, copies[str(one.run)], trust_code)
                train_to_a_result(config, copies[str(one.run)], trust_code=trust_code)
    noise = _noise_of_the_seed(originals)
    figures = [figure for one in originals for figure in _checked(one, copies[str(one.run)], noise)]
    return {"agrees": all(figure["verdict"] != "differs" for figure in figures), "figures": figures}


def find_originals(path: Location, moved: Mapping[str, str]) -> list[Original]:
    """The finished runs, each after its trained parents and teachers. An imported or saved one is used as it is."""
    sweep, found, numbers = SweepFolder(path), dict[str, Original](), itertools.count()
    trials = {str(Workdir(sweep.path / name)): name for name in sweep.read_index()["trials"]}

    def add(run: Workdir, name: str) -> None:
        if str(run) in found:
            return
        config = run.read_config()
        if not run.results_file.exists():
            raise UserError(f"{run} has no results to reproduce. Name a run or a sweep that has finished training.")
        named = (fields.run_and_checkpoint(one)[0] for one in config.train.learns_from)
        parents = {one: _parent(one, run, moved) for one in named}
        for parent in (one for one in parents.values() if not one.read_config().has_only_weights):
            add(parent, trials.get(str(parent), f".parents/{next(numbers)}-{parent.path.name}"))
        found[str(run)] = Original(run, config, name, parents)

    finished = {run: name for run, name in trials.items() if Workdir(run).results_file.exists()}
    if len(finished) < len(trials):
        log.warning(f"{len(trials) - len(finished)} of the {len(trials)} trials have no results, and are left out.")
    for run, name in finished.items() or [(str(path), "")]:
        add(Workdir(run), name)
    return list(found.values())


def figures_of(run: Workdir) -> dict[str, float]:
    def numbers(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
        for key, value in values.items():
            if isinstance(value, Mapping):
                yield from numbers(value, f"{prefix}{key}.")
            elif isinstance(value, int | float):
                yield prefix + key, value

    return dict(numbers(storage.read_json(run.results_file), ""))


def _parent(name: str, child: Workdir, moved: Mapping[str, str]) -> Workdir:
    """A trial's parent lies beside it, wherever the sweep's folder has gone."""
    is_sibling = any(fields.run_and_checkpoint(one)[0] == Path(name).name for one in recorded_parents(child))
    place = child.path.parent / Path(name).name if is_sibling else _now_at(name, moved)
    with _where_it_began(child):
        if not (parent := Workdir(place)).config_file.exists():
            raise UserError(
                f"{child} was trained from {name}, which is not there. Give its place as --moved={name}=NEW."
            )
    return parent


def _now_at(name: str, moved: Mapping[str, str]) -> str:
    for old, new in moved.items():
        name = name.replace(old, new)
    return name


def _where_it_began(run: Workdir) -> contextlib.AbstractContextManager[None]:
    """Relative paths are read from the directory that the run started in, if this machine has it."""
    directory = run.read_provenance()[-1].get("directory", "")
    return contextlib.chdir(directory) if os.path.isdir(directory) else contextlib.nullcontext()


@contextlib.contextmanager
def _with_its_code(one: Original, trust_code: bool) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        kept = {name: text for name, text in code.kept_code(one.run).items() if name.endswith(".py")}
        for name, text in kept.items():
            storage.write_whole(storage.locate(folder) / name, text)
        with imports.allowing({name: Path(folder, name) for name in kept if trust_code}):
            code.require_trust(one.run, one.config.plugins, trust_code)
            if changed := code.changed_files(one.config.plugins, one.run):
                raise UserError(
                    f"Python has another {changed[0]} than the one that trained {one.run}. "
                    "Reproduce it in a new process, from which that one cannot be imported."
                )
            yield


def _config_again(one: Original, copies: Mapping[str, Workdir], moved: Mapping[str, str]) -> ConfigDict:
    config, values = load_config(str(one.run), trust_code=True), one.config.flat()
    override(config, {key: _now_at(values[key], moved) for key in PLACES})

    def again(name: str) -> str:
        run, checkpoint = fields.run_and_checkpoint(name)
        return f"{copies.get(str(one.parents[run]), one.parents[run])}{f'@{checkpoint}' * bool(checkpoint)}"

    override(config, {key: ",".join(map(again, fields.listed_runs(values[key]))) for key in _OTHER_RUNS})
    config.data.cache = fields.defaults(DataConfig)["cache"]
    if jax.device_count() != one.run.read_provenance()[-1]["devices"]["count"]:
        override(config, {f"mesh.{axis}": size for axis, size in dataclasses.asdict(MeshConfig()).items()})
    return config


def _require_same_data(one: Original, config: ConfigDict, copy: Workdir, trust_code: bool) -> None:
    try:
        now = prepared(fitted(config, copy, trust_code)).hashes
    except UserError as error:
        raise UserError(f"{error} If a file of {one.run} has moved, pass --moved=OLD=NEW.") from None
    for split, then in one.run.read_provenance()[-1]["data"].items():
        if now.get(split) != then:
            raise UserError(f"data.{split} ({getattr(one.config.data, split)}) is not the text that {one.run} had.")


def _noise_of_the_seed(originals: Sequence[Original]) -> dict[str, float]:
    """For each figure, the most by which two seeds may differ. The variance is pooled, as in `compare`."""
    seeds: dict[tuple[str, str], list[float]] = {}
    for one in (one for one in originals if not one.run.has_diverged):
        settings = {
            key: value for key, value in resume.meaning(one.config).items() if key not in ("seed", *_OTHER_RUNS)
        }
        family = repr((settings, [name.partition(",seed=")[0] for name in one.parents]))
        for figure, value in figures_of(one.run).items():
            seeds.setdefault((figure, family), []).append(value)
    noise = {}
    for figure in {figure for figure, _ in seeds}:
        variance, freedom = pooled_variance([values for (name, _), values in seeds.items() if name == figure])
        if freedom:
            noise[figure] = min(float(stats.t.isf(_NOISE_LEVEL / 2, freedom)), 5) * math.sqrt(2 * variance)
    return noise


def _checked(one: Original, copy: Workdir, noise: Mapping[str, float]) -> Iterator[dict[str, Any]]:
    """If the training itself was repeated exactly, no noise can excuse a figure."""
    first, second = ([line["loss"] for line in read_metrics(run)[-1:]] for run in (one.run, copy))
    again = figures_of(copy)
    for figure, value in figures_of(one.run).items():
        gap, verdict = abs(again.get(figure, math.inf) - value), "differs"
        if gap <= _ROUNDING * abs(value):
            verdict = "exact"
        elif first != second and gap <= noise.get(figure, 0):
            verdict = "within the seeds' noise"
        name = one.name or one.run.path.name
        yield {"run": name, "figure": figure, "original": value, "reproduced": again.get(figure), "verdict": verdict}
