"""Takes the user's code to cloud machines, which share nothing with this one.

A shipment is a folder. `project/` is the checkout, `config/` has the user's config file, and `work/` is the workers'
current directory, with the Python files of the user's. install.sh makes `.venv` there.
"""

import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from transformer.launch.job import Job, is_mounted

import transformer
from transformer import imports, plugins, storage
from transformer.config.fields import listed
from transformer.config.metrics import ROUGE, is_learned
from transformer.config.schema import Config, DataConfig
from transformer.console import log
from transformer.errors import UserError
from transformer.runs.provenance import commit_of
from transformer.runs.run_config import given_tokenizer
from transformer.runs.teachers import teachers_of
from transformer.tokenizers.huggingface import HuggingFaceTokenizer

CONFIG_FOLDER = "../config"
_PROJECT = ("pyproject.toml", "README.md", "constraints.txt", "transformer", "configs", "launch")
_MOST_BYTES = 100_000_000

# A TPU VM's own Python may be too old, so uv finds or fetches another.
_INSTALL = """\
set -euo pipefail
cd "$(dirname "$0")"
export PATH="$PATH:$HOME/.local/bin"
command -v uv >/dev/null || python3 -m pip install --quiet --user uv
uv venv --quiet --clear --python '>=3.11,<3.14' .venv
uv pip install --quiet --python .venv --compile-bytecode --constraints project/constraints.txt './project[{extras}]'
"""


def install_script(job: Job) -> str:
    datas = [config.data for config in job.configs]
    caches = [data.cache for data in datas if re.search("(tfds|hf):", _corpora(data))]
    if not all(map(storage.is_remote, caches)):
        log.warning(
            "Every worker will download and prepare the corpus, on paid time and again after a preemption. "
            "Run `transformer prepare` first, and give both it and this --config.data.cache=gs://BUCKET/cache."
        )
    extras = {"tpu", *(extra for config in job.configs for extra in _extras(config))}
    return _INSTALL.format(extras=",".join(sorted(extras)))


def preamble() -> str:
    """Of a script in the shipment. After it, `python` is the installed one."""
    return 'set -euo pipefail\ncd "$(dirname "$0")/work"\nexport PATH="$PWD/../.venv/bin:$PATH"\n'


def require_reachable(job: Job, mounted: Sequence[str]) -> None:
    for flag, path in job.local_paths():
        if not is_mounted(path, mounted):
            raise UserError(
                f"{flag} is {path}, which the workers cannot reach. Give a gs:// address, "
                "or name a folder that they all mount at the same path with --mounted."
            )
        if not path.startswith("/"):
            raise UserError(f"{flag} is {path}, but the workers start in another folder. Write it in full, from /.")


def pack(job: Job, checkout: str | None, scripts: Mapping[str, str], folder: Path) -> None:
    project, configs = _find_checkout(checkout), job.configs
    parts = {folder / "project" / name: project / name for name in _PROJECT}
    parts |= {folder / "work" / file.name: file for file in Path.cwd().glob("*.py")}
    for name, file in (
        one for config in configs for code in _plugins(config) for one in plugins.source_files(code).items()
    ):
        top = Path(name).parts[0]  # The whole package, which may hold files that are not Python.
        parts[folder / "work" / top] = Path(str(file).removesuffix(name), top)
    if job.config_file:
        parts[folder / "config" / job.config_file.name] = job.config_file
        parts |= {folder / "config" / name: file for name, file in imports.neighbours(job.config_file).items()}
    files = {
        destination / file.relative_to(source): file
        for destination, source in parts.items()
        for file in ([source] if source.is_file() else source.rglob("*"))
        if file.is_file() and "__pycache__" not in file.parts
    }
    if sum(file.stat().st_size for file in files.values()) > _MOST_BYTES:
        largest = max(files.values(), key=lambda file: file.stat().st_size)
        raise UserError(f"The code to ship is over {_MOST_BYTES // 10**6} MB. Move {largest} and its like out of it.")
    for destination, file in files.items():
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, destination)
    (folder / "work").mkdir(exist_ok=True)
    (folder / "project/transformer/commit.txt").write_text(commit_of(project) or "")
    for name, script in scripts.items():
        (folder / name).write_text(script)


def listing(scripts: Mapping[str, str], commands: Sequence[tuple[str, Sequence[str]]]) -> str:
    """For a dry run. Each command comes with a word on when it runs."""
    files = [f"# SHIPMENT/{name}\n{script}" for name, script in scripts.items()]
    return "\n".join([*files, *(f"# {when}\n{shlex.join(command)}" for when, command in commands)])


def _find_checkout(given: str | None) -> Path:
    places = [Path(given).expanduser()] if given else [Path(transformer.__file__).parents[1], Path.cwd()]
    for place in places:
        if all((place / name).exists() for name in _PROJECT):
            return place
    raise UserError(f"The workers install a clone of this project, and {places[-1]} is none. Name one with --checkout.")


def _plugins(config: Config) -> list[str]:
    return [*config.plugins, *(name for one in teachers_of(config) for name in one.config.model.plugins.values())]


def _extras(config: Config) -> list[str]:
    """Only those that the workers may need go along."""
    needs = {
        "wmt": "tfds:" in _corpora(config.data),
        "datasets": "hf:" in _corpora(config.data),
        "pretrained": any(map(is_learned, config.metrics))
        or (not config.data.vocabulary and isinstance(given_tokenizer(config), HuggingFaceTokenizer)),
        "rouge": any(name in ROUGE for name in config.metrics),
        "wandb": "wandb" in listed(config.train.callbacks),
    }
    return [extra for extra, is_needed in needs.items() if is_needed]


def _corpora(data: DataConfig) -> str:
    return ",".join([data.train, data.valid, data.test, data.synthetic])
