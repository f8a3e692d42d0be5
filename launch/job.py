"""What is launched, wherever it goes."""

import dataclasses
import functools
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from transformer import storage
from transformer.config.fields import listed_runs
from transformer.config.loading import config_flags, find_config, shipped_configs
from transformer.config.schema import Config, DataConfig
from transformer.config.trials import Trial, chains, choose, expand
from transformer.corpora.download import SOURCES
from transformer.corpora.names import paths_named, stands_alone
from transformer.errors import UserError
from transformer.experiments.sweeping import checked, checked_config
from transformer.runs.configs import load_config, run_named
from transformer.runs.sweep_folder import SweepFolder
from transformer.runs.workdir import Workdir
from transformer.training.inputs import open_splits


@dataclasses.dataclass(frozen=True)
class Job:
    """One run, or with `is_sweep` the `chosen` trials (by default all), up to `parallel` of them at once.

    With no `config`, it is `transformer check`.
    """

    config: str | None
    overrides: dict[str, str]
    trust_code: bool
    workdir: str
    is_sweep: bool = False
    chosen: Sequence[str] = ()
    parallel: int | None = None

    def checked_configs(self, with_files: bool = False) -> list[Config]:
        """Of every run that waits for no other. `with_files` also refuses what the workdir or the data would."""
        if self.config is None:
            return []
        folder = SweepFolder(self.workdir)
        if self.is_sweep:
            ready = [one for one in self.trials if not one.waits_for(self.trials)]
            configs = [checked(one, folder.workdir(one) if with_files else None, self.trust_code) for one in ready]
        else:
            config = self._loaded()
            configs = [checked_config(config, Workdir(self.workdir) if with_files else None, self.trust_code)]
        if with_files:
            if self.is_sweep:
                folder.require_ours()
            for data in {one.data for one in configs}:
                open_splits(data)
        return configs

    @functools.cached_property
    def configs(self) -> list[Config]:
        return self.checked_configs()

    @functools.cached_property
    def trials(self) -> list[Trial]:
        if not self.config:
            return []
        return choose(expand(self._loaded(), SweepFolder(self.workdir).path), self.chosen)

    def arguments(self, config_folder: str | None = None) -> list[str]:
        """Of `transformer`, for the whole job. The user's config file is named in full, or as in `config_folder`."""
        if self.config is None:
            return ["check", f"--workdir={self.workdir}"]
        name = str(run_named(self.config) or self.config)
        if self.config_file:
            path, variant = find_config(self.config)
            file = f"{config_folder or path.absolute().parent}/{path.name}"
            name = f"{file}:{variant}" if variant else file
        flags = config_flags(name, self.overrides, self.trust_code)
        return ["sweep" if self.is_sweep else "train", f"--workdir={self.workdir}", *flags]

    def lanes(self, config_folder: str | None = None) -> list[list[str]]:
        """The arguments of each lane, which runs beside the others. Chains of trials are dealt out in turn."""
        if not self.is_sweep or not (self.parallel or self.chosen):
            return [self.arguments(config_folder)]
        groups = chains(self.trials)
        count = min(self.parallel or 1, len(groups))
        flags = [[f"--trial={one.name}" for chain in groups[lane::count] for one in chain] for lane in range(count)]
        return [[*self.arguments(config_folder), *lane] for lane in flags]

    @property
    def config_file(self) -> Path | None:
        """None if the config is named as a shipped one, or is a run's."""
        if self.config is None or self.config.partition(":")[0] in shipped_configs() or run_named(self.config):
            return None
        return find_config(self.config)[0]

    def _loaded(self) -> Any:
        return load_config(str(self.config), self.overrides, trust_code=self.trust_code)

    def names(self, given: str | None, count: int) -> list[str]:
        """For `count` cloud resources. By default, from the workdir, so that a second launch meets the first."""
        if given and not re.fullmatch(r"[a-z]([-a-z0-9]{0,32}[a-z0-9])?", given):
            raise UserError(f"--name is {given!r}. Use up to 34 small letters, digits and hyphens, from a letter.")
        name = given or f"transformer-{hashlib.sha256(self.workdir.encode()).hexdigest()[:8]}"
        return [name] if count == 1 else [f"{name}-{lane}" for lane in range(count)]

    def local_paths(self) -> list[tuple[str, str]]:
        """What the job needs of a disk, as it is spelt, each after the flag that names it. Downloads are left out."""
        named = [("--workdir", self.workdir), ("--config", str((self.config and run_named(self.config)) or ""))]
        for config in self.configs:
            named += [*_corpus_paths(config.data), ("train.init_from", config.train.init_from)]
            named += [("train.teacher", teacher) for teacher in listed_runs(config.train.teacher)]
        return [(flag, path) for flag, path in dict.fromkeys(named) if path and not storage.is_remote(path)]


def is_mounted(path: str, mounted: Sequence[str]) -> bool:
    return any(Path(storage.locate(path)).is_relative_to(storage.locate(folder)) for folder in mounted)


def _corpus_paths(data: DataConfig) -> Iterator[tuple[str, str]]:
    for key in ("train", "valid", "test", "synthetic", "vocabulary"):
        for name in paths_named(getattr(data, key), data.root):
            if not _is_downloaded(name, data):
                yield f"data.{key}", name if stands_alone(name) else os.path.join(data.root, name)


def _is_downloaded(name: str, data: DataConfig) -> bool:
    """Whether each worker can fetch both sides of the corpus, into a home folder of its own."""
    if not data.download or not data.root.startswith("~"):
        return False
    offered = {file.removesuffix(".gz") for file in SOURCES[data.download].sha256}
    return all(f"{name}.{language}" in offered for sides in data.every_direction for language in sides if language)
