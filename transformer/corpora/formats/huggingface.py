"""A split of a dataset on the Hugging Face Hub, or of a folder in the Hub's layout."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformer.corpora.formats.parquet import ROWS_AT_ONCE, read_arrow
from transformer.corpora.languages import Languages, Pair
from transformer.errors import UserError, import_extra, one_line


class Dataset(NamedTuple):
    name: str
    config: str | None
    split: str

    @classmethod
    def of(cls, reference: str) -> "Dataset":
        """NAME:CONFIG:SPLIT, or NAME:SPLIT for a dataset with one config."""
        name, *rest = re.split(r":(?![^\[]*\])", reference)  # A slice holds a colon too.
        if not name or len(rest) not in (1, 2) or not rest[-1]:
            raise UserError(f"hf:{reference} is not hf:NAME:CONFIG:SPLIT. Write it like hf:wmt/wmt14:de-en:train.")
        return cls(name, rest[0] or None if len(rest) == 2 else None, rest[-1])


def read_dataset(dataset: Dataset, languages: Languages) -> Iterator[Pair]:
    """The library keeps its own copy, in $HF_HOME."""
    datasets = import_extra("datasets", extra="datasets", needed_by="A corpus named hf:…")
    try:
        rows: Any = datasets.load_dataset(dataset.name, dataset.config, split=dataset.split).with_format("arrow")
    except Exception as error:  # The Hub, the network and each format fail in their own way.
        raise UserError(
            f"Cannot open the Hugging Face dataset {dataset.name}: {one_line(error.__cause__ or error)}\n"
            "Check its name, config and split. A gated one needs `hf auth login`. With no network, name a local copy."
        ) from None
    yield from read_arrow(
        rows.features.arrow_schema, lambda _: rows.iter(ROWS_AT_ONCE), languages, f"hf:{dataset.name}"
    )
