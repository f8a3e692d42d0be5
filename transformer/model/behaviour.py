"""Judges a researcher's modules by what they do: whether the model is causal, keeps packed examples apart, and decodes
as its full pass does.

Every parameter is first moved a little, because a gate that starts at zero would hide what it lets through later.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from transformer import plugins
from transformer.data.batch import Sequences
from transformer.errors import UserError
from transformer.model.attention import MultiHeadAttention
from transformer.model.decoding import prefill
from transformer.model.masks import mask_between
from transformer.model.sown import ignoring_sown
from transformer.model.state import Arrays, Graph
from transformer.model.transformer import Transformer

LEAK_TOLERANCE = 1e-4  # Of the largest output. An exact mask gives 0, and a Fourier transform about 1e-6.
DECODING_TOLERANCE = 1e-3
FUTURE_ADVICE = "Move information between positions only where mask.dense() allows it."
PACKING_ADVICE = (
    "A row holds several examples, so mix only positions with the same mask.query_segments, "
    "and count them by mask.query_positions."
)
CACHE_ADVICE = "The KV cache serves a decoder in which only MultiHeadAttention moves information between positions."
_PROMPT = 3


class Leaks(NamedTuple):
    """How far a token's output moves when tokens that it must not see are changed."""

    from_the_future: float
    from_other_examples: float


def require_no_leak(graph: Graph, arrays: Arrays, row_lengths: tuple[int, int]) -> None:
    leaks = measure_leaks(graph, arrays, row_lengths)
    named = " and ".join(f"{key}={reference}" for key, reference in graph.config.plugins.items())
    if leaks.from_the_future > LEAK_TOLERANCE:
        raise UserError(
            f"With {named}, the decoder is not causal: its output depends on later tokens, so it would learn to copy "
            f"them. {FUTURE_ADVICE}"
        )
    if leaks.from_other_examples > LEAK_TOLERANCE:
        raise UserError(
            f"With {named}, an output depends on another example that is packed beside it, or on its place in the "
            f"row. {PACKING_ADVICE}"
        )


def measure_leaks(graph: Graph, arrays: Arrays, row_lengths: tuple[int, int]) -> Leaks:
    """On two rows of the run's lengths, in training mode and in `eval()` mode."""

    def measure(arrays: Arrays) -> tuple[Array, Array]:
        arrays, model = _moved(graph, arrays), graph.merge(arrays)
        source, target = (_packed(model, length) if length else None for length in row_lengths)
        assert target is not None
        is_watched = (target.segments == 2) & (np.arange(2) == 0)[:, None]
        length = int(is_watched.sum())
        cuts = sorted({1, min(2, length), length // 2 + 1, length - 1} - {0, length}) or [length]

        # The first case changes nothing, the last all other examples, and those between the watched one's future.
        is_future = [is_watched & (target.positions >= cut) for cut in cuts]
        in_target = np.stack([np.zeros_like(is_watched), *is_future, ~is_watched])
        is_last = np.arange(len(in_target)) == len(in_target) - 1

        def outputs(case: tuple[Array, Array]) -> Array:
            others = source and case[1] & ((source.segments != 2) | (np.arange(2) > 0)[:, None])
            inputs = source and _changed(model, source, others), _changed(model, target, case[0])
            return jnp.stack([_forward(graph, arrays, *inputs, deterministic=mode) for mode in (False, True)])

        results = jax.lax.map(outputs, (in_target, is_last))
        must_stay = (is_watched & ~in_target[1:])[:, None, :, :, None]
        moves = jnp.where(must_stay, abs(results[1:] - results[0]), 0).max(axis=(1, 2, 3, 4))
        # Nor may it matter where in its row the example lies.
        first = _forward(graph, arrays, source and _rolled(source), _rolled(target), deterministic=True)[0, :length]
        by_its_place = abs(first - results[0, 1, 0, length : 2 * length]).max()
        largest = jnp.where(is_watched[..., None], abs(results[0]), 0).max()
        return moves[:-1].max() / largest, jnp.maximum(moves[-1], by_its_place) / largest

    return Leaks(*map(float, jax.jit(measure)(arrays)))


def cache_serves(graph: Graph, arrays: Arrays, length: int) -> bool:
    """Whether decoding with the KV cache gives what the full pass gives. It is measured once for each length."""
    if graph.has_own_decoder and (graph, length) not in _served:
        try:
            _served[graph, length] = float(decoding_error(graph, arrays, length, use_cache=True)) <= DECODING_TOLERANCE
        except Exception:  # A layer that wants whole rows fails in its own way on a single token.
            _served[graph, length] = False
    return _served.get((graph, length), True)


_served: dict[tuple[Graph, int], bool] = {}


@functools.partial(jax.jit, static_argnames=("graph", "length", "use_cache"))
def decoding_error(graph: Graph, arrays: Arrays, length: int, use_cache: bool) -> Float[Array, ""]:
    """After a short prompt, the true sentence hops between two beams, and a wrong token takes the other."""
    arrays = _moved(graph, arrays)
    model = _in_float32(graph, arrays)
    length = int(min(length, model.most_positions))
    tokens = np.random.default_rng(0).integers(model.head.vocab_size, size=(2, length))
    source = Sequences.of([tokens[0, ::-1], tokens[1, :_PROMPT]]) if model.config.has_encoder else None
    given = min(_PROMPT, length - 1)
    _, context = prefill(model, source, Sequences.of(tokens[:, :given]), 2, use_cache)

    def step(context: Any, position: Array) -> tuple[Any, Array]:
        new = jnp.where(jnp.arange(2) == position % 2, jnp.asarray(tokens)[:, position, None], 0)
        parents, positions = jnp.full((2, 2), (position + 1) % 2), jnp.full(2, position)
        output, context = context.step(_in_float32(graph, arrays), new, parents, positions)
        return context, output[:, position % 2]

    _, decoded = jax.lax.scan(step, context.with_slots(length + 2), jnp.arange(given, length))
    whole = _forward(graph, arrays, source, Sequences.of(tokens), deterministic=True)[:, given:]
    return abs(decoded.swapaxes(0, 1) - whole).max() / abs(whole).max()


def require_right_shapes(model: Transformer, row_lengths: tuple[int, int]) -> None:
    """Calls each kind of plugin once, so that a wrong result is named at its source. Use it under `jax.eval_shape`."""
    config, dtype = model.config, model.embedding.dtype
    source, target = (jax.tree.map(jnp.asarray, _packed(model, length)) if length else None for length in row_lengths)
    assert target is not None

    def zeros(text: Sequences) -> Array:
        return jnp.zeros((*text.tokens.shape, config.d_model), dtype)

    def require(key: str, call: Callable[[Transformer], Any], is_right: Callable[[Any], bool]) -> None:
        if key in config.plugins and not is_right(result := ignoring_sown(call, model)):
            shown = result[0] if key == "model.attention" and isinstance(result, tuple | list) else result
            raise plugins.refusal(key, config.plugins[key], f"returns {plugins.describe(shown)}")

    if found := next((one for _, one in nnx.iter_modules(model) if isinstance(one, MultiHeadAttention)), None):
        shape, mask = (2, found.config.num_heads, row_lengths[1]), mask_between(target, target)
        q, v = (jnp.zeros((*shape, depth), dtype) for depth in (found.config.d_k, found.config.d_v))
        require(
            "model.attention",
            lambda _: found.attention(q, q, v, mask, mask.query_positions, mask.key_positions),
            lambda result: isinstance(result, tuple | list) and len(result) == 2 and jnp.shape(result[0]) == v.shape,
        )
    if source:
        inputs = zeros(source), mask_between(source, source)
        require("model.encoder_layer", lambda model: model.encoder.layers[0](*inputs), _is_activations)
    memory = source and zeros(source), source and mask_between(target, source)
    arguments = zeros(target), model.causal_mask(target), *memory
    require("model.decoder_layer", lambda model: model.decoder.layers[0](*arguments), _is_activations)


def _is_activations(result: Any) -> bool:
    return isinstance(result, jax.Array) and result.ndim == 3


def _moved(graph: Graph, arrays: Arrays) -> Arrays:
    def moved(array: Array, phase: int) -> Array:
        noise = jnp.sin(jnp.arange(array.size, dtype=jnp.float32) ** 1.5 % 1000 + phase + 1).reshape(array.shape)
        return array + (0.2 * noise / math.sqrt(array.shape[-2] if array.ndim > 1 else 1)).astype(array.dtype)

    return arrays | {name: moved(arrays[name], phase) for phase, name in enumerate(graph.parameters)}


def _in_float32(graph: Graph, arrays: Arrays) -> Transformer:
    model = graph.merge(arrays)
    model.embedding.dtype = jnp.float32
    return model


def _forward(graph: Graph, arrays: Arrays, source: Sequences | None, target: Sequences, deterministic: bool) -> Array:
    """Batch statistics mix the examples by design, so the running ones are used in both modes."""
    model = _in_float32(graph, arrays)
    model.set_attributes(deterministic=deterministic, use_running_average=True, raise_if_not_found=False)
    return ignoring_sown(lambda model: model(*jax.tree.map(jnp.asarray, (source, target))), model)


def _packed(model: Transformer, row_length: int) -> Sequences:
    """Two rows, each with three examples and then padding, as far as there is room."""
    length, places = int(min(max(row_length // 3 - 1, 1), model.most_positions)), np.arange(row_length)
    segments = np.tile((places // length + 1) * (places < 3 * length), (2, 1))
    tokens = np.random.default_rng(0).integers(model.head.vocab_size, size=segments.shape)
    return Sequences(*(x.astype(np.int32) for x in (tokens, places % length * (segments > 0), segments)))


def _rolled(text: Sequences) -> Sequences:
    """With the first example last."""
    return jax.tree.map(lambda array: np.roll(array, -int((text.segments[0] == 1).sum()), axis=1), text)


def _changed(model: Transformer, text: Sequences, where: Any) -> Sequences:
    return text._replace(tokens=jnp.where(where, (text.tokens + 1) % model.head.vocab_size, text.tokens))
