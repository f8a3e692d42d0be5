"""Line-aligned text: one file a language."""

import itertools
import re
from collections.abc import Iterator

from transformer.corpora.languages import Pair
from transformer.corpora.text import File, read_lines
from transformer.errors import UserError

# IWSLT's training files put lines of markup around each talk, from the first line on.
_FIRST_TAG = re.compile(r"\s*<(url>|doc docid=)")
_TAG = re.compile(r"\s*</?(doc|url|keywords|speaker|talkid|title|description|reviewer|translator)\b")


def read_aligned(source: File, target: File) -> Iterator[Pair]:
    return _without_tags(_side_by_side(source, target))


def read_one_sided(file: File) -> Iterator[Pair]:
    return _without_tags(("", line) for line in read_lines(file))


def _without_tags(pairs: Iterator[Pair]) -> Iterator[Pair]:
    first = list(itertools.islice(pairs, 1))
    has_tags = first and _FIRST_TAG.match(first[0][1])
    yield from (pair for pair in pairs if not _TAG.match(pair[1])) if has_tags else itertools.chain(first, pairs)


def _side_by_side(source: File, target: File) -> Iterator[Pair]:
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
