"""Parquet: flat columns, or Hugging Face's `translation` struct."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from transformer.corpora.formats.columns import require_columns
from transformer.corpora.languages import Languages, Pair
from transformer.corpora.text import File, open_bytes
from transformer.errors import UserError

ROWS_AT_ONCE = 8192


def read_parquet(file: File, languages: Languages) -> Iterator[Pair]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open_bytes(file) as stream:
        table = pq.ParquetFile(stream)

        def read(names: list[str]) -> Iterable[Any]:
            return (pa.Table.from_batches([batch]) for batch in table.iter_batches(ROWS_AT_ONCE, columns=names))

        yield from read_arrow(table.schema_arrow, read, languages, file)


def read_arrow(
    schema: Any, read: Callable[[list[str]], Iterable[Any]], languages: Languages, place: object
) -> Iterator[Pair]:
    """`read` gives Arrow tables that have at least the named columns."""
    import pyarrow as pa

    struct = next((f for f in schema if f.name.lower() == "translation" and pa.types.is_struct(f.type)), None)
    fields = list(schema if struct is None else struct.type)
    chosen = [fields[i] for i in require_columns([f.name for f in fields], languages, place) if i is not None]
    for field in chosen:
        if pa.types.is_nested(field.type):
            raise UserError(f"{place}: the column {field.name} holds {field.type}, not text.")
    names = [field.name if struct is None else f"{struct.name}.{field.name}" for field in chosen]
    for flat in (table.flatten() for table in read(names)):
        *sources, targets = (flat[name].cast(pa.large_string()).fill_null("").to_pylist() for name in names)
        yield from zip(sources[0] if sources else [""] * len(targets), targets, strict=True)
