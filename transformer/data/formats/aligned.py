"""Line-aligned text: one file a language."""

import itertools
from collections.abc import Iterator

from transformer.data.languages import Pair
from transformer.data.text import File, read_lines
from transformer.errors import UserError


def read_aligned(source: File, target: File) -> Iterator[Pair]:
    """The files may differ in length only by blank lines after the same last line of text."""
    source_count = target_count = source_end = target_end = 0
    for number, (source_line, target_line) in enumerate(itertools.zip_longest(*map(read_lines, (source, target))), 1):
        if source_line is not None:
            source_count, source_end = number, number if source_line.strip() else source_end
        if target_line is not None:
            target_count, target_end = number, number if target_line.strip() else target_end
        if source_count == target_count:
            yield source_line, target_line
    if source_count != target_count and source_end != target_end:
        raise UserError(
            f"{source} has {source_count:,} lines but {target} has {target_count:,}. "
            "Line N of one must translate line N of the other."
        )


def read_one_sided(file: File) -> Iterator[Pair]:
    return (("", line) for line in read_lines(file))
