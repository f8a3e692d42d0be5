"""The tasks of running text. Each turns a window of tokens into examples that fill a row.

A window comes as its pieces, one for each document in it. No example reaches from one piece into another.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from jaxtyping import Int

from transformer.config.schema import Config
from transformer.data.batch import Example
from transformer.tokenizers.protocol import Tokenizer

Piece = Int[np.ndarray, " _"]
Rng = np.random.Generator


def causal_lm(pieces: list[Piece], tokenizer: Tokenizer, rng: Rng, config: Config) -> list[Example]:
    return [Example([], piece.tolist()) for piece in pieces]


def prefix_lm(pieces: list[Piece], tokenizer: Tokenizer, rng: Rng, config: Config) -> list[Example]:
    """An encoder-decoder's window has two halves. One's prefix is as long as the other's rest, so both rows fill."""
    length, examples = config.data.max_length, []
    share, ends = rng.integers(1, length) / length, np.cumsum([len(piece) for piece in pieces])
    tokens = np.concatenate(pieces)
    for first, own_share in ((0, share), (length, 1 - share)):
        bounds = np.unique(np.clip([0, *ends], first, min(first + length, len(tokens))))
        prefixes = np.diff(np.round(own_share * (bounds - first)).astype(int))
        for start, end, prefix in zip(bounds, bounds[1:], prefixes, strict=False):
            if prefix < end - start and (prefix or not config.model.has_encoder):
                examples.append(Example(tokens[start : start + prefix].tolist(), tokens[start + prefix : end].tolist()))
    return examples


def span_corruption(pieces: list[Piece], tokenizer: Tokenizer, rng: Rng, config: Config) -> list[Example]:
    """T5's (Raffel et al. 2020). The source has a sentinel for each span, and the target each sentinel and its span.

    The window has a fixed number of spans, which fall among its pieces by their lengths.
    """
    ends = np.cumsum([0, *map(len, pieces)])
    noise, spans = _noise_and_spans(int(ends[-1]), config)
    spans_before = np.floor(ends / ends[-1] * spans + rng.random()).astype(int)
    shares = zip(np.diff(np.round(spans_before * noise / spans).astype(int)), np.diff(spans_before), strict=True)
    texts = (piece[:-1] if piece[-1] == tokenizer.eos else piece for piece in pieces)
    return [
        _corrupted(text, int(noise), int(spans), tokenizer, rng)
        for text, (noise, spans) in zip(texts, shares, strict=True)
        if spans and len(text)
    ]


def masked_lm(pieces: list[Piece], tokenizer: Tokenizer, rng: Rng, config: Config) -> list[Example]:
    """BERT's (Devlin et al. 2019). Of the chosen tokens, 80% are masked, 10% replaced at random, and 10% kept."""
    tokens = np.concatenate(pieces)
    places = np.flatnonzero(tokens != tokenizer.eos)
    chosen = rng.permutation(places)[: max(round(len(places) * config.data.task_options["noise_density"]), 1)]
    fate, others = rng.random(len(chosen)), rng.choice(_ordinary_tokens(cast(Any, tokenizer)), len(chosen))
    source, weights = tokens.copy(), np.zeros(len(tokens))
    source[chosen] = np.where(fate < 0.8, tokenizer.mask, np.where(fate < 0.9, others, tokens[chosen]))
    weights[chosen] = 1
    bounds = itertools.pairwise(itertools.accumulate(map(len, pieces), initial=0))
    examples = [Example(*(one[start:end].tolist() for one in (source, tokens, weights))) for start, end in bounds]
    before, after = tokenizer.special_tokens["source"]

    def framed(one: Example) -> Example:
        """A published encoder reads each text between two tokens of its own."""
        end = after if one.target[-1] != tokenizer.eos else ()
        weights = np.pad(one.weights, (len(before), len(end))).tolist()
        return Example([*before, *one.source, *end], [*before, *one.target, *end], weights)

    return list(map(framed, examples)) if before else examples


TASKS: dict[str, Callable[[list[Piece], Tokenizer, Rng, Config], list[Example]]] = {
    task.__name__: task for task in (causal_lm, prefix_lm, span_corruption, masked_lm)
}


def window_length(config: Config, tokenizer: Tokenizer) -> int:
    """How many tokens of text fill `data.max_length` with the task's examples."""
    length, has_encoder = config.data.max_length, config.model.has_encoder
    if config.data.task == "masked_lm" and tokenizer.special_tokens["source"].before:
        return length - 2 - length // 32  # Each document starts with a token.
    if config.data.task != "span_corruption":
        return length * (2 if config.data.task == "prefix_lm" and has_encoder else 1)

    def fits(window: int) -> bool:
        noise, spans = _noise_and_spans(window, config)
        if has_encoder:
            room = config.row_lengths[1] * length // config.data.row_length
            return window - noise + spans + 1 <= length and noise + spans + 1 <= room
        return window + 2 * spans + 2 + length // 32 <= length  # Each document's target has an end token.

    return next(filter(fits, range(2 * length, 0, -1)))


def window_examples(
    window: Piece, before: int, tokenizer: Tokenizer, rng: Rng, config: Config
) -> tuple[list[Example], list[int]]:
    """With the decoder's first input for each. `before` is the token before the window, which `causal_lm` reads."""
    cuts = ((window[:-1] == tokenizer.eos).nonzero()[0] + 1).tolist()
    pieces = [window[start:end] for start, end in itertools.pairwise([0, *cuts, None])]
    examples = TASKS[config.data.task](pieces, tokenizer, rng, config)
    starts = [tokenizer.start] * len(examples)
    if config.data.task == "causal_lm" and before != tokenizer.eos:
        starts[0] = before
    return examples, starts


def _noise_and_spans(tokens: int, config: Config) -> tuple[int, int]:
    options = config.data.task_options
    noise = max(round(tokens * options["noise_density"]), 1)
    return noise, max(round(noise / options["mean_span_length"]), 1)


def _corrupted(text: Piece, noise: int, spans: int, tokenizer: Tokenizer, rng: Rng) -> Example:
    """Every way to cut the noise into spans, and to place them so that no two touch, is equally likely."""
    spans = min(spans, (len(text) + 1) // 2)
    noise = max(min(noise, len(text) - spans + 1), spans)
    noise_before = np.sort(np.append(rng.permutation(noise - 1)[: spans - 1] + 1, 0))
    text_before = np.sort(rng.permutation(len(text) - noise + 1)[:spans])
    source, target, tokens, read = list[int](), list[int](), text.tolist(), 0
    bounds = itertools.pairwise([*noise_before.tolist(), noise])
    sentinels = itertools.cycle(tokenizer.sentinels)  # A very long row uses them again.
    for kept, (first, last), sentinel in zip(text_before.tolist(), bounds, sentinels, strict=False):
        source += [*tokens[read : kept + first], sentinel]
        target += [sentinel, *tokens[kept + first : (read := kept + last)]]
    return Example([*source, *tokens[read:], tokenizer.eos], [*target, tokenizer.eos])


@functools.lru_cache(2)
def _ordinary_tokens(tokenizer: Any) -> Piece:
    special = [tokenizer.eos, tokenizer.start, tokenizer.unknown, tokenizer.mask, *tokenizer.never_written]
    special += tokenizer.named_tokens().values()
    return np.setdiff1d(np.arange(tokenizer.size), [*special, *tokenizer.sentinels])
