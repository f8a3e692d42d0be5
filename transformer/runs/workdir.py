"""A run's folder: where each thing is, and who may write there."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import filelock
from etils import epath

from transformer import storage
from transformer.config import fields
from transformer.config.schema import Config
from transformer.errors import UserError
from transformer.runs import migrations
from transformer.runs.migrations import FORMAT_VERSION
from transformer.storage import Location
from transformer.tokenizers import huggingface, sentencepiece
from transformer.tokenizers.protocol import Tokenizer

_LOCK_SECONDS = 0.5  # `status` takes the lock for a moment, to see whether it is free.
_HARMLESS = re.compile(r"\..*|logs|.*\.log|teacher-copies")
_MISREAD_IN_A_BUCKET = re.compile(r"[\[\]*?#%\\]")


class Workdir:
    def __init__(self, path: Location) -> None:
        self.path = storage.locate(path)
        self.config_file = self.path / "config.json"
        self.vocabulary_file = self.path / sentencepiece.FILE
        self.provenance_file = self.path / "provenance.json"
        self.results_file = self.path / "results.json"
        self.diagnostics_file = self.path / "diagnostics.png"
        self.metrics_file = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.translations = self.path / "translations"
        self.code = self.path / "code"
        self.checkpoints = self.path / "checkpoints"
        self.shared_weights = self.checkpoints / "shared"
        self.teacher_copies = self.path / "teacher-copies"
        # Hidden, since they are there before the folder is a workdir.
        self.lock_file = self.path / ".lock"
        self.status_file = self.path / ".status.json"
        self.parents_file = self.path / ".parents.json"

    def __str__(self) -> str:
        return str(self.path)

    @property
    def entries(self) -> list[epath.Path]:
        """Every file and folder that a run may write here."""
        named = [path for path in vars(self).values() if path != self.path]
        return [*named, *(self.path / name for name in (huggingface.FOLDER, "logs", "wandb-id.txt"))]

    def is_in_use(self) -> bool:
        """By a run, even a damaged one or one that has only just begun. Other programs write a config.json too."""
        is_config = self.config_file.exists() and not self.config_file.is_dir()
        return self.status_file.exists() or (is_config and b'"format_version"' in self.config_file.read_bytes())

    @property
    def has_diverged(self) -> bool:
        return self.results_file.exists() and bool(storage.read_json(self.results_file).get("diverged"))

    def read_config(self) -> Config:
        if not self.config_file.exists():
            raise UserError(f"{self} is not a workdir: it has no config.json. Name a folder that `train` has written.")
        saved = storage.read_json(self.config_file)
        version = saved.pop("format_version", None) if isinstance(saved, dict) else None
        if not isinstance(version, int):
            raise UserError(f"{self} is not a workdir: its config.json has no format_version. Name another folder.")
        if version > FORMAT_VERSION:
            raise UserError(f"{self} has format {version}, but this release reads up to {FORMAT_VERSION}. Upgrade it.")
        try:
            return fields.build(Config, migrations.config_values(saved))
        except UserError as error:
            raise UserError(f"{self.config_file} was edited, or saved by a newer release. {error}") from None

    def read_tokenizer(self) -> Tokenizer:
        """Directed as the run's config says."""
        tokenizer: Tokenizer
        if (self.path / huggingface.FRAMING).exists():
            listed = [file for file in storage.listing(self.path / huggingface.FOLDER) if file.name[0] != "."]
            files = {f"{huggingface.FOLDER}/{file.name}": file.read_bytes() for file in listed}
            tokenizer = huggingface.HuggingFaceTokenizer(files)
        else:
            tokenizer = sentencepiece.SentencePieceTokenizer.load(self.vocabulary_file)
        return tokenizer.directed(self.read_config().data)

    def read_provenance(self) -> list[dict[str, Any]]:
        """One entry for each time training started."""
        return storage.read_json(self.provenance_file) if self.provenance_file.exists() else []

    def write_config(self, config: Config) -> None:
        values = fields.values_of(config)
        values["train"]["accept_changed_code"] = False  # It is given for one start, and not for all that follow.
        storage.write_json(self.config_file, {"format_version": FORMAT_VERSION, **values})

    def write_tokenizer(self, tokenizer: Tokenizer) -> None:
        for name, content in tokenizer.files.items():
            storage.write_whole(self.path / name, content)

    def require_ours(self) -> None:
        """Refuses a folder that holds something else, or whose name could reach another's files."""
        if storage.is_remote(self.path) and (found := _MISREAD_IN_A_BUCKET.search(str(self))):
            raise UserError(
                f"Cloud Storage's tools read the {found[0]} in {self} as a wildcard, a version or an escape. "
                "Name a workdir without any of [ ] * ? # % \\."
            )
        if self.config_file.exists():
            self.read_config()
        elif self.path.exists():
            if storage.is_in_the_way(self.path):
                raise UserError(f"{self} is a file. The workdir must be a new or empty folder.")
            if others := strangers(self.path):
                raise UserError(f"{self} holds {others[0]} but is not a workdir. Name a new or empty folder.")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second writer out. The system frees the lock when its holder dies. Object stores have none."""
        with contextlib.ExitStack() as stack:
            if not storage.is_remote(self.path):
                try:
                    self.path.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(filelock.FileLock(self.lock_file, timeout=_LOCK_SECONDS))
                except filelock.Timeout:
                    raise UserError(
                        f"Another process is training in {self}, or saving there. Stop it, or name another workdir."
                    ) from None
                except OSError as error:
                    raise UserError(f"Cannot write to {self}: {error.strerror}. Name another workdir.") from None
            yield


def workdir_and_checkpoint(name: str) -> tuple[Workdir, str | None]:
    run, checkpoint = fields.run_and_checkpoint(name)
    meant, _, mistyped = run.rpartition("@")
    if meant and "/" not in mistyped and not Workdir(run).path.exists() and Workdir(meant).checkpoints.exists():
        raise UserError(f"{meant} has no checkpoint {mistyped!r}. After @, write best, last, average, ema or a step.")
    return Workdir(run), checkpoint


def strangers(folder: epath.Path) -> list[str]:
    """What a new run may not find in its folder. Hidden files, logs and its teachers may be there before it is."""
    return [file.name for file in storage.listing(folder) if not _HARMLESS.fullmatch(file.name)]
