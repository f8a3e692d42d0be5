"""Stop strings, as a logits processor that ends a hypothesis once its text holds one."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int


class Stops:
    """An automaton whose state is the longest end of the text that begins a stop, so a stop may span tokens."""

    def __init__(self, stops: Sequence[str], token_bytes: Sequence[bytes]) -> None:
        whole = [stop.encode() for stop in stops]
        begun = {start: n for n, start in enumerate(sorted({one[:n] for one in whole for n in range(len(one))}))}
        self._ended = len(begun)

        def state_of(text: bytes) -> int:
            return (
                self._ended
                if text.endswith(tuple(whole))
                else next(begun[text[n:]] for n in range(len(text) + 1) if text[n:] in begun)
            )

        by_byte = np.array(
            [*([state_of(start + bytes([byte])) for byte in range(256)] for start in begun), [self._ended] * 256]
        )
        lengths, content = np.array(list(map(len, token_bytes))), np.frombuffer(b"".join(token_bytes), np.uint8)
        firsts = np.cumsum(lengths) - lengths
        self._by_token = np.repeat(np.arange(self._ended + 1, dtype=np.int16)[:, None], len(lengths), axis=1)
        for place in range(lengths.max()):
            longer = np.flatnonzero(lengths > place)
            self._by_token[:, longer] = by_byte[self._by_token[:, longer], content[firsts[longer] + place]]

    def start(self, source: str) -> np.int16:
        return np.int16(0)

    def __call__(self, state: Int[Array, ""], scores: Array, written: Any) -> Array:
        return scores

    def update(self, state: Int[Array, ""], token: Int[Array, ""]) -> Int[Array, ""]:
        return jnp.asarray(self._by_token)[state, token]

    def has_ended(self, state: Int[Array, ""]) -> Bool[Array, ""]:
        return state == self._ended


def before_any(text: str, stops: Sequence[str], start: int = 0) -> str:
    """Up to the first stop that lies after `start`."""
    return text[: min((place for stop in stops if (place := text.find(stop, start)) >= 0), default=len(text))]
