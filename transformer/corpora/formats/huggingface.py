"""A split of a dataset on the Hugging Face Hub, or of a folder in the Hub's layout."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformer.corpora.formats.parquet import ROWS_AT_ONCE, read_arrow
from transformer.corpora.languages import Languages, Pair
from transformer.corpora.templates import Templates
from transformer.errors import UserError, import_extra, one_line


class Dataset(NamedTuple):
    name: str
    config: str | None
    split: str
    revision: str | None = None

    @classmethod
    def of(cls, reference: str) -> "Dataset":
        """NAME:CONFIG:SPLIT, or NAME:SPLIT for a dataset with one config."""
        name, *rest = re.split(r":(?![^\[]*\])", reference)  # A slice holds a colon too.
        if not name or len(rest) not in (1, 2) or not rest[-1]:
            raise UserError(f"hf:{reference} is not hf:NAME:CONFIG:SPLIT. Write it like hf:wmt/wmt14:de-en:train.")
        return cls(name, rest[0] or None if len(rest) == 2 else None, rest[-1])

    def on_the_hub(self) -> "Dataset":
        """There, a name may end in @REVISION."""
        name, _, revision = self.name.partition("@")
        return self._replace(name=name, revision=revision or None)

    @property
    def commit(self) -> str:
        """The revision, if it is one that never moves."""
        return self.revision if self.revision and re.fullmatch("[0-9a-f]{40}", self.revision) else ""


def find_commit(dataset: Dataset) -> str:
    """The one that the Hub has now, or with no network, that of the library's own copy."""
    with _library(dataset) as datasets:
        commit = datasets.load_dataset_builder(dataset.name, dataset.config, revision=dataset.revision).hash
    if dataset.commit not in ("", commit):
        raise UserError(
            f"The Hub cannot be reached, and the copy of {dataset.name} is of {commit}, not {dataset.commit}."
        )
    return commit


def read_dataset(dataset: Dataset, languages: Languages, templates: Templates) -> Iterator[Pair]:
    """The library keeps its own copy, in $HF_HOME."""
    with _library(dataset) as datasets:
        loaded = datasets.load_dataset(dataset.name, dataset.config, split=dataset.split, revision=dataset.revision)
    rows = loaded.with_format("arrow")
    yield from read_arrow(
        rows.features.arrow_schema, lambda _: rows.iter(ROWS_AT_ONCE), languages, templates, f"hf:{dataset.name}"
    )


@contextlib.contextmanager
def _library(dataset: Dataset) -> Iterator[Any]:
    datasets = import_extra("datasets", extra="datasets", needed_by="A corpus named hf:…")
    try:
        yield datasets
    except Exception as error:  # The Hub, the network and each format fail in their own way.
        raise UserError(
            f"Cannot open the Hugging Face dataset {dataset.name}: {one_line(error.__cause__ or error)}\n"
            "Check its name, config and split. A gated one needs `hf auth login`. With no network, name a local copy."
        ) from None
