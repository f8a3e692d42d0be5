"""Line-aligned text: one file a language."""

import itertools
from collections.abc import Iterator

from transformer.data.languages import Pair
from transformer.data.text import File, read_lines
from transformer.errors import UserError


def read_aligned(source: File, target: File) -> Iterator[Pair]:
    """Blank lines at the very end of the longer file shift nothing, and are ignored."""
    source_count = target_count = 0
    has_unmatched_text = False
    for source_line, target_line in itertools.zip_longest(read_lines(source), read_lines(target)):
        source_count += source_line is not None
        target_count += target_line is not None
        if source_line is not None and target_line is not None:
            yield source_line, target_line
        elif (source_line or target_line or "").strip():
            has_unmatched_text = True
    if has_unmatched_text:
        raise UserError(
            f"{source} has {source_count:,} lines but {target} has {target_count:,}. "
            "Line N of one must translate line N of the other."
        )


def read_one_sided(file: File) -> Iterator[Pair]:
    return (("", line) for line in read_lines(file))
