"""Changes to training text, which teach a model what clean corpora lack."""

import hashlib
import random
import re
import string
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from transformer import plugins
from transformer.config.schema import DataConfig
from transformer.corpora.conversations import Conversation
from transformer.corpora.corpus import nfc
from transformer.corpora.languages import Pair
from transformer.errors import UserError

# What is copied and not translated, each kind with its weight. # is a digit, 9 a few, W a word, and * an emoji.
_KINDS = {
    "# ## ### #### 9 9 9 9.## 9.9 9,### ##:## 9% $9 9-9 ##/##/#### +9-9": 2,
    "%s %s %d %#$s %(W)s %.#f {W} {W} {W} {W_W} {#} {{W}} ${W} <W> [W]": 2,
    "https://W.com/W https://W.org/W https://www.W.W http://W.W/9 https://W.net/W/W https://example.W/W www.W.com": 3,
    "W@W.com W@W.com W@W.org W.W@W.W W9@W.net W@example.W @W": 3,
    "* * * **": 1,
}
_EMOJI = [*range(0x1F300, 0x1F650), *range(0x1F680, 0x1F700), *range(0x1F900, 0x1FB00), *range(0x2600, 0x27C0)]
_WORD = re.compile(r"\b[a-z]{3,9}\b")
_REMEMBERED_WORDS = 20_000


class Noise:
    """One variant of the text. It follows from `data.seed`, the variant's number and the order of the pairs."""

    def __init__(self, config: DataConfig, variant: int) -> None:
        self._config = config
        self._rng = random.Random(f"{config.seed} {variant}")
        self._their_rng = np.random.default_rng([config.seed, variant])
        self._transform = plugins.load("data.transform", config.transform) if config.transform else None
        self._copies = _Copies(self._rng)

    def __call__(self, pairs: Iterable[tuple[int, Pair]]) -> Iterator[tuple[int, Pair | None]]:
        """Each pair comes after its corpus's index. None is one that the researcher's transform drops."""
        config, rng = self._config, self._rng
        for index, pair in pairs:
            if isinstance(pair[0], Conversation) and (self._transform or config.case_noise or config.copy_noise):
                raise UserError("Noise and data.transform would turn a conversation into plain text. Leave them out.")
            noised = self._transformed(self._transform, pair) if self._transform else pair
            if noised and config.case_noise and rng.random() < config.case_noise:
                noised = noised[0].upper() if rng.random() < 0.9 else noised[0].lower(), noised[1]
            if noised and config.copy_noise and rng.random() < config.copy_noise:
                noised = self._copies.added_to(*noised)
            yield index, noised

    def _transformed(self, transform: Callable[..., object], pair: Pair) -> Pair | None:
        with plugins.explaining_mistakes():
            result = transform(*pair, self._their_rng)
        if result is None:
            return None
        if not isinstance(result, tuple | list) or len(result) != 2 or not all(isinstance(s, str) for s in result):
            raise plugins.refusal("data.transform", self._config.transform, f"returns {plugins.describe(result)}")
        return nfc(str(result[0])), nfc(str(result[1]))


class _Copies:
    """Strings that a translation must keep. A model copies only the tokens that it has practised, so they vary."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._words: list[str] = []  # Each once, so that the rare have their turn.
        self._known: set[str] = set()

    def added_to(self, source: str, target: str) -> Pair:
        """Nothing says which words align, so it goes equally far into both sentences."""
        rng, own_words = self._rng, _WORD.findall(source.lower())
        for word in own_words + _WORD.findall(target.lower()) if len(self._words) < _REMEMBERED_WORDS else ():
            if word not in self._known:
                self._known.add(word)
                self._words.append(word)
        (kind,) = rng.choices(list(_KINDS), list(_KINDS.values()))
        copied = re.sub("[#9W*]", lambda mark: self._filled(mark[0], own_words), rng.choice(kind.split()))
        depth = min(max(rng.uniform(-0.1, 1.1), 0), 1)

        def insert(text: str) -> str:
            space = " " if " " in text or text.isascii() else ""  # Some scripts have none.
            parts = text.split(space) if space else list(text)
            parts.insert(round(depth * len(parts)), copied)
            return space.join(parts)

        return insert(source), insert(target)

    def _filled(self, mark: str, own_words: list[str]) -> str:
        rng = self._rng
        if mark == "*":
            return chr(rng.choice(_EMOJI))
        if mark != "W":
            return "".join(rng.choices(string.digits, k=1 if mark == "#" else rng.randint(1, 6)))
        letters = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 5)))
        first, second = (rng.choice(self._words or [letters]) for _ in range(2))
        # The source's own words are those that the model is most tempted to translate.
        return rng.choice([letters, first, first, first[:3] + second[-3:], rng.choice(own_words or [letters])])


def noise_fingerprint(config: DataConfig) -> list[object]:
    """Of the noise in the text. It changes when the transform's module does."""
    return [config.case_noise, config.copy_noise, code_fingerprint(config.transform)]


def code_fingerprint(name: str) -> list[str]:
    code = plugins.source_code(name).values() if plugins.is_plugin(name) else ()
    return [name, hashlib.sha256(b"".join(code)).hexdigest()]
