"""How a text is written, which decides what a metric takes for a word."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import regex

from transformer.corpora.corpus import nfc

# Scripts with no spaces between words, by their ISO codes. Hrkt is Japanese with no Chinese characters.
CHINESE, JAPANESE, KOREAN = ("Hani", "Hans", "Hant"), ("Jpan", "Hrkt", "Hira", "Kana"), ("Kore", "Hang")
OTHER_UNSPACED = ("Thai", "Khmr", "Laoo", "Mymr", "Tibt", "Yiii")
UNSPACED = "[ー" + "".join(rf"\p{{Script={name}}}" for name in ("Hani", "Hira", "Kana", *OTHER_UNSPACED)) + "]"

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 1000, 500
_LETTERS_IN_A_SYLLABLE = 3
_LONGEST_MEAN_WORD = 7  # With its space, in an unspaced script that someone has split into words.


class Writing(NamedTuple):
    script: str  # One of those above, or else empty.
    has_spaces: bool
    letters: str  # A sample, with their marks.

    def share_outside(self, is_known: Callable[[str], bool]) -> float:
        return sum(not is_known(letter) for letter in self.letters) / max(len(self.letters), 1)


def writing_of(lines: Sequence[str]) -> Writing:
    """Judged by lines from all over the text."""
    sample = [line[:_SAMPLE_CHARACTERS].strip() for line in lines[:: len(lines) // _SAMPLE_LINES + 1] if line]
    text = nfc("".join(sample))
    letters = "".join(regex.findall(r"[\p{L}\p{M}]+", text))
    script = _main_script(letters)
    is_split = sum(len(line.split()[1:]) for line in sample) * _LONGEST_MEAN_WORD >= len(text)
    return Writing(script, is_split or script in ("", *KOREAN), letters)


def _main_script(letters: str) -> str:
    def count(script: str) -> int:
        return len(regex.findall(rf"\p{{Script={script}}}", letters))

    han, kana = count("Hani"), count("Hira") + count("Kana")
    # Chinese quotes a Japanese name now and then, but Japanese is never so short of kana.
    with_han = "Hani" if kana <= han / 10 else "Jpan" if han else "Hrkt"
    sizes = {with_han: han + kana, "Hang": count("Hang")} | {script: count(script) for script in OTHER_UNSPACED}
    sizes = {"": len(letters) - sum(sizes.values())} | sizes
    # One of these characters is a whole syllable, so a few names in Latin letters do not outweigh them.
    return max(
        sizes, key=lambda script: sizes[script] * (_LETTERS_IN_A_SYLLABLE if script in (with_han, "Hang") else 1)
    )
