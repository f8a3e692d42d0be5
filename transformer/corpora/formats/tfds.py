"""Translation datasets of TensorFlow Datasets. Reading needs no TensorFlow, from ArrayRecord or from TFRecord."""

import contextlib
import importlib.util
import itertools
import os
import re
import struct
import sys
from collections.abc import Iterator
from typing import Any
from xml.sax.saxutils import unescape

from etils import epath

from transformer.console import log
from transformer.corpora.formats.columns import require_columns
from transformer.corpora.languages import Languages, Pair
from transformer.errors import UserError, suggest

_READ_AT_ONCE = 4096
_TFRECORD_HEADER = struct.Struct("<Q4x")  # The record's length, and a checksum.
_TFRECORD_FOOTER_BYTES = 4  # Another checksum.


def read_tfds(reference: str, languages: Languages) -> Iterator[Pair]:
    """`reference` is NAME:SPLIT. The data lives in $TFDS_DATA_DIR, by default ~/tensorflow_datasets."""
    name, _, split = re.sub(r":(?=[^\[]*\])", "\0", reference).rpartition(":")  # A slice holds a colon too.
    if not name or not split:
        raise UserError(f"tfds:{reference} names no split. Write it like tfds:wmt14_translate/de-en:train.")
    split = split.replace("\0", ":")
    builder = _prepared_builder(name, languages)
    if (whole_split := split.partition("[")[0]) not in builder.info.splits:
        raise UserError(f"{name} has no split {whole_split!r}. {suggest(whole_split, builder.info.splits)}")
    keys = list(builder.info.features.keys())
    source, target = require_columns(keys, languages, f"tfds:{name}")
    # WMT's validation and test sets were made from SGML, and TFDS does not unescape them.
    is_escaped = name.startswith("wmt") and whole_split != "train"

    def text(record: dict[str, Any], column: int | None) -> str:
        value = "" if column is None else record[keys[column]]
        value = value.decode() if isinstance(value, bytes) else str(value)
        return unescape(value, {"&quot;": '"', "&apos;": "'"}) if is_escaped else value

    read = _read_tfrecords if builder.info.file_format.value == "tfrecord" else _read_data_source
    for record in read(builder, split):
        yield text(record, source), text(record, target)


def _read_data_source(builder: Any, split: str) -> Iterator[dict[str, Any]]:
    records = builder.as_data_source(split)
    for start in range(0, len(records), _READ_AT_ONCE):
        yield from records.__getitems__(range(start, min(start + _READ_AT_ONCE, len(records))))


def _read_tfrecords(builder: Any, split: str) -> Iterator[dict[str, Any]]:
    """TFDS's default format, which it reads only through TensorFlow."""
    for shard in builder.info.splits[split].file_instructions:
        records = _records(epath.Path(shard.filename), count=shard.skip + shard.take)
        yield from map(builder.info.features.deserialize_example_np, itertools.islice(records, shard.skip, None))


def _records(file: epath.Path, count: int) -> Iterator[bytes]:
    try:
        with file.open("rb") as stream:
            for _ in range(count):
                (length,) = _TFRECORD_HEADER.unpack(stream.read(_TFRECORD_HEADER.size))
                record = stream.read(length)
                if len(stream.read(_TFRECORD_FOOTER_BYTES)) < _TFRECORD_FOOTER_BYTES:
                    raise EOFError
                yield record
    except (FileNotFoundError, EOFError, struct.error):
        raise UserError(f"{file} is missing or cut short. Delete {file.parent}, and it is prepared again.") from None


def _prepared_builder(name: str, languages: Languages) -> Any:
    import tensorflow_datasets as tfds

    # Otherwise TFDS asks a Google bucket about every dataset that it opens.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    if wmt := re.match(r"(wmt\d\d|wmt_t2t)_translate", name):
        if importlib.util.find_spec(module := f"tensorflow_datasets.translate.{wmt[1]}"):
            importlib.import_module(module)  # TFDS does not find these by name until then.
        if "/" not in name and "en" in languages and languages.source:
            name = name.replace(wmt[0], f"{wmt[0]}/{next(side for side in languages if side != 'en')}-en")
    try:
        builder = tfds.builder(name, try_gcs=False)
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        cause = str(error).splitlines()[0].partition(" Here are")[0]
        raise UserError(f"Cannot open the TFDS dataset {name}: {cause} WMT's pairs are named like de-en.") from None
    if not builder.is_prepared():
        builder = tfds.builder(name, try_gcs=False, file_format="array_record")
        _prepare(builder, name, needs_tensorflow=bool(wmt))
    return builder


def _prepare(builder: Any, name: str, needs_tensorflow: bool) -> None:
    import tensorflow_datasets as tfds

    if needs_tensorflow and not all(map(importlib.util.find_spec, ("tensorflow", "importlib_resources"))):
        raise UserError(
            f"{name} is not yet prepared in {builder.data_dir}, and preparing it needs TensorFlow. "
            "In the checkout, run pip install -c constraints.txt '.[wmt]' and try again. Or set data.train, "
            "data.valid and data.test to files, such as the Parquet shards of huggingface.co/datasets/wmt/wmt14."
        )
    log.info(f"Preparing {name} in {builder.data_dir}. This happens once, and can take an hour.")
    manual_dir = os.path.join(builder.data_dir_root, "downloads", "manual")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            builder.download_and_prepare(
                download_config=tfds.download.DownloadConfig(try_download_gcs=False, manual_dir=manual_dir)
            )
    except Exception as error:  # Downloads, checksums and archives each fail in their own way.
        raise UserError(
            f"TFDS could not prepare {name}: {type(error).__name__}: {error}\n"
            f"An archive that it cannot fetch can be downloaded by hand into {manual_dir}."
        ) from error
