"""Finds held-out text among the passages of a corpus, however its words are spaced or its lines are broken."""

from collections.abc import Iterable

from transformer.corpora.passages import of_texts, passages

_WINDOW, _STRIDE = 192, 32  # Characters, without whitespace.
_PROBE = _WINDOW + _STRIDE  # So much text holds one of the windows that were kept.


class Overlap:
    def __init__(self) -> None:
        self._reasons: dict[int, str] = {}

    def add(self, documents: Iterable[str], reason: str) -> None:
        for document in documents:
            letters = _letters(document)
            windows = (letters[at : at + _WINDOW] for at in range(0, len(letters) - _WINDOW + 1, _STRIDE))
            whole = (_letters(one.text) for one in passages(of_texts([document])))
            self._reasons |= dict.fromkeys(map(hash, (*windows, *whole)), reason)

    def reason(self, passage: str) -> str | None:
        """A passage must match in its middle and at one end, so a header or a footer that many share is no match."""
        if not self._reasons:
            return None
        letters = _letters(passage)
        if (whole := self._reasons.get(hash(letters))) or (last := len(letters) - _PROBE) < 0:
            return whole

        def near(start: int) -> str | None:
            windows = (letters[at : at + _WINDOW] for at in range(start, start + _STRIDE))
            return next(filter(None, map(self._reasons.get, map(hash, windows))), None)

        return near(last // 2) and (near(0) or near(last))


def _letters(text: str) -> str:
    return "".join(text.split())
