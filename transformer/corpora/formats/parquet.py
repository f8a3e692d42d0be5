"""Parquet: flat columns, or Hugging Face's `translation` struct."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from transformer.corpora.conversations import KEYS, as_a_pair, find_turns
from transformer.corpora.formats.rows import SAMPLE_ROWS, is_text
from transformer.corpora.formats.selection import Selection, find_field, note_unread, pairs_of, select
from transformer.corpora.languages import Languages, Pair
from transformer.corpora.preferences import is_beyond_a_table, read_record
from transformer.corpora.templates import NO_TEMPLATES, Templates
from transformer.corpora.text import File, open_bytes
from transformer.errors import UserError

ROWS_AT_ONCE = 8192


def read_parquet(file: File, languages: Languages, templates: Templates = NO_TEMPLATES) -> Iterator[Pair]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open_bytes(file) as stream:
        table = pq.ParquetFile(stream)

        def read(names: list[str]) -> Iterable[Any]:
            return (pa.Table.from_batches([batch]) for batch in table.iter_batches(ROWS_AT_ONCE, columns=names))

        yield from read_arrow(table.schema_arrow, read, languages, templates, file)


def read_arrow(
    schema: Any, read: Callable[[list[str]], Iterable[Any]], languages: Languages, templates: Templates, place: object
) -> Iterator[Pair]:
    """`read` gives Arrow tables that have at least the named columns."""
    import pyarrow as pa

    kinds = {f.name: [] if pa.types.is_nested(f.type) else "text" * ("string" in str(f.type)) for f in schema}
    if not templates.columns and is_beyond_a_table(kinds, languages):
        records = (one for table in read(schema.names) for one in table.to_pylist())
        yield from (read_record(one, languages, f"{place}, row {number}") for number, one in enumerate(records, 1))
        return
    turns = next((f.name for f in schema if f.name.lower() in KEYS and pa.types.is_nested(f.type)), None)
    if turns and languages.source and not templates.columns:
        names = [turns, *(name for name in schema.names if name.lower() == "system")]
        every = (find_turns(one) for table in read(names) for one in table.select(names).to_pylist())
        yield from (as_a_pair(one, f"{place}, row {number}") for number, one in enumerate(every, 1))
        return
    struct = next((f for f in schema if f.name.lower() == "translation" and pa.types.is_struct(f.type)), None)
    fields = {field.name: field for field in schema}
    if struct is not None:
        # Beside the struct, a column is read only for a template, since "id" there is not Indonesian.
        beside = {name: f for name, f in fields.items() if find_field(name, templates.columns) is not None}
        fields = {f"{struct.name}.{field.name}": field for field in struct.type} | beside
    paths, names, types = list(fields), [f.name for f in fields.values()], [f.type for f in fields.values()]
    selection = select(names, languages, templates, place)
    chosen = selection.columns
    for index in chosen:
        if pa.types.is_nested(types[index]):
            raise UserError(f"{place}: the column {names[index]} holds {types[index]}, not text.")

    def texts(table: Any, index: int) -> list[str]:
        return table.flatten()[paths[index]].cast(pa.large_string()).fill_null("").to_pylist()

    def rows() -> Iterator[tuple[Selection, dict[int, str]]]:
        for table in read([paths[index] for index in chosen]):
            for cells in zip(*(texts(table, index) for index in chosen), strict=True):
                yield selection, dict(zip(chosen, cells, strict=True))

    if others := [i for i, kind in enumerate(types) if i not in chosen and kind in (pa.string(), pa.large_string())]:
        for table in itertools.islice(read([paths[index] for index in others]), 1):
            note_unread((names[index] for index in others if is_text(texts(table[:SAMPLE_ROWS], index))), place)
    yield from pairs_of(((*row, None) for row in rows()), languages, place)
