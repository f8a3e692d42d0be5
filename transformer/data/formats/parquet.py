"""Parquet: flat columns, or Hugging Face's `translation` struct."""

from collections.abc import Iterator

from transformer.data.formats.columns import require_columns
from transformer.data.languages import Languages, Pair
from transformer.data.text import File, open_bytes
from transformer.errors import UserError


def read_parquet(file: File, languages: Languages) -> Iterator[Pair]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open_bytes(file) as stream:
        table = pq.ParquetFile(stream)
        fields = list(table.schema_arrow)
        struct = next((f for f in fields if f.name.lower() == "translation" and pa.types.is_struct(f.type)), None)
        fields = fields if struct is None else list(struct.type)
        chosen = [fields[i] for i in require_columns([f.name for f in fields], languages, file) if i is not None]
        for field in chosen:
            if pa.types.is_nested(field.type):
                raise UserError(f"{file}: the column {field.name} holds {field.type}, not text.")
        names = [field.name if struct is None else f"{struct.name}.{field.name}" for field in chosen]
        for batch in table.iter_batches(8192, columns=names):
            flat = pa.Table.from_batches([batch]).flatten()
            *sources, targets = (flat[name].cast(pa.large_string()).fill_null("").to_pylist() for name in names)
            yield from zip(sources[0] if sources else [""] * len(targets), targets, strict=True)
