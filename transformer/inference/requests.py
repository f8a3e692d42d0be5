"""What a search is asked for each sentence, and the few shapes of arrays that hold it."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from transformer.config.schema import DecodeConfig
from transformer.data.batch import padded
from transformer.decoding.search import Constraints, SamplingParameters
from transformer.errors import UserError
from transformer.inference.engine import Inputs
from transformer.inference.ensemble import round_up, round_up_finely

# What one of `decode.batch_size` sentences may take. Wider beams and longer sentences get fewer rows.
_BEAMS_A_ROW, _KEYS_A_ROW = 8, 512
_GUESS_WITH_NO_SOURCE = 128
_SHARED_AT_LEAST = 8  # Tokens. Each length is compiled apart, so it is also a multiple of this.


class Request(NamedTuple):
    """One row to decode. Lengths count the prefix. A sample depends on the seed, `line` and `draw` alone."""

    source: list[int]
    start: int
    prefix: list[int]
    limit: int
    line: int
    draw: int = 0
    shortest: int = 0
    unscored: int = 0  # So many tokens of the prefix add nothing to the log-probability,
    uncounted: int = 0  # and so many nothing to the length penalty.
    source_length: int = 0  # So many of them are the source.
    shared: int = 0  # So many of the decoder's first inputs are those of all the requests, and are read once.
    text: str = ""  # For the logits processors.

    def as_a_prompt(self) -> "Request":
        """For a decoder-only model, which reads the source before the prefix."""
        n = len(self.source)
        lengths = {name: getattr(self, name) + n for name in ("limit", "shortest", "unscored", "uncounted")}
        return self._replace(source=[], prefix=[*self.source, *self.prefix], source_length=n, **lengths)

    @property
    def padded_tokens(self) -> int:
        """What reading its source and its prefix takes, with padding."""
        return max(_width([self]), prompt_width([self]) - self.shared, 1)


class Shape(NamedTuple):
    """A decode state's rows, the most tokens in a source, and the slots in a row of the cache."""

    rows: int
    width: int
    slots: int

    @classmethod
    def of(cls, requests: Sequence[Request], beams: int, batch_size: int, margin: int = 1) -> "Shape":
        """The slots are `margin` times a guess: an output a quarter longer than its source, which the beams share."""
        width, prompt = _width(requests), prompt_width(requests)
        most = round_up(max(request.limit - len(request.prefix) for request in requests), least=16)
        branches = min(10 * (beams - 1), 4 * beams + 20)  # The more beams, the more they share.
        source = width or max(max(request.source_length - request.shared for request in requests), 0)
        slots = prompt + min(most, margin * (5 * source // 4 or _GUESS_WITH_NO_SOURCE)) + margin * branches
        crowding = max(beams / _BEAMS_A_ROW, (width + slots) / _KEYS_A_ROW)
        return cls(max(batch_size // round_up(int(np.ceil(crowding)), least=1), 1), width, slots + -slots % 16)


def lay_out(
    requests: dict[int, Request],
    rows: int,
    length: int,
    config: DecodeConfig,
    processors: Sequence[Any] = (),
    least: int = 0,
) -> Inputs:
    """Hypotheses have room for `length` tokens. Rows without a request have a limit of 0, so they never start.

    Sources and prompts are padded to at least `least` tokens.
    """
    numbers = np.array([*requests] + [-1] * (rows - len(requests)), np.int32)
    filled = [*requests.values()] + [Request([], 0, [], 0, 0)] * (rows - len(requests))

    def each(value: Callable[[Request], int]) -> np.ndarray:
        return np.array([value(one) for one in filled], np.int32)

    constraints = Constraints(
        starts=each(lambda one: one.start),
        prefixes=padded([one.prefix for one in filled], length).tokens,
        prefix_lengths=each(lambda one: len(one.prefix)),
        shortest=each(lambda one: one.shortest),
        limits=each(lambda one: one.limit),
        uncounted=each(lambda one: one.uncounted),
        source_lengths=each(lambda one: one.source_length),
        parameters=SamplingParameters.of(config, rows),
        states=tuple(_first_states(processor, [one.text for one in filled]) for processor in processors),
    )
    source = padded([one.source for one in filled], max(_width(filled), least)) if _width(filled) else None
    shared = filled[0].shared
    width = max(prompt_width(filled) - shared, 0 if source else least)
    prompt = padded([[one.start, *one.prefix][shared:-1] for one in filled], width)
    prompt = prompt._replace(positions=prompt.positions + shared * prompt.segments)
    prompt = prompt._replace(is_prompt=(prompt.segments > 0) & (prompt.positions < constraints.source_lengths[:, None]))
    is_scored = (prompt.segments > 0) & (prompt.positions >= each(lambda one: one.unscored)[:, None])
    identities = np.array([(one.line, one.draw) for one in filled], np.uint32)
    return Inputs(numbers, source, prompt, is_scored if is_scored.any() else None, constraints, identities)


def with_shared_start(requests: Sequence[Request]) -> list[Request]:
    """Such as a system prompt, or the examples of a few-shot prompt. It ends before any token that is scored."""
    common = len(os.path.commonprefix([[one.start, *one.prefix][: one.unscored][:-1] for one in requests]))  # type: ignore[type-var]
    return [one._replace(shared=common - common % _SHARED_AT_LEAST if len(requests) > 1 else 0) for one in requests]


def _first_states(processor: Any, texts: list[str]) -> Any:
    states = list(map(processor.start, texts))
    try:
        return jax.tree.map(lambda *rows: jax.numpy.asarray(np.stack(rows)), *states)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{type(processor).__name__}.start must give arrays of the same shapes for every text: {error}"
        ) from None


def _width(requests: Sequence[Request]) -> int:
    longest = max(len(request.source) for request in requests)
    return longest and round_up_finely(longest, least=16)


def prompt_width(requests: Sequence[Request]) -> int:
    """The room for their prefixes."""
    longest = max(len(request.prefix) for request in requests) - (shared := requests[0].shared)
    return shared + (longest if longest < 2 else round_up_finely(longest, least=8))
