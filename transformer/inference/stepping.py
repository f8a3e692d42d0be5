"""One decoding step: from the model's logits to the search's next token, or with a draft to its next few."""

from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer.decoding import speculative
from transformer.decoding.search import Search
from transformer.inference.ensemble import Ensemble, mean_probability
from transformer.model.decoding import Cached, Context, Output
from transformer.model.transformer import Transformer
from transformer.sharding.rules import constrain


def step(ensemble: Ensemble, search: Search, caches: list[Context]) -> tuple[Search, list[Context]]:
    if search.options.draft_tokens:
        return _with_a_draft(ensemble, search, cast(list[Cached], caches))
    models = ensemble.models()
    read = [
        cache.step(model, search.last, search.parents, search.positions)
        for model, cache in zip(models, caches, strict=True)
    ]
    return search.advance(_logits(ensemble, models, [output for output, _ in read])), [cache for _, cache in read]


def _with_a_draft(ensemble: Ensemble, search: Search, caches: list[Cached]) -> tuple[Search, list[Context]]:
    models, of_the_draft = ensemble.models(), []
    if ensemble.has_draft:
        drafts, cache = _drafted(ensemble, search, caches[-1])
        models, caches, of_the_draft = models[:-1], caches[:-1], [cache]
    else:
        drafts = _looked_up(search, caches[0])
    tokens = jnp.concatenate([search.last, drafts], axis=1)
    read = [cache.extend(model, tokens, search.positions) for model, cache in zip(models, caches, strict=True)]
    search = speculative.verify(search, drafts, _logits(ensemble, models, [output for output, _ in read]))
    return search, [cache.before(search.positions) for cache in [*(cache for _, cache in read), *of_the_draft]]


def _drafted(ensemble: Ensemble, search: Search, cache: Cached) -> tuple[Int[Array, "batch count"], Cached]:
    """The smaller model carries the same search on. It reads its last token too, in case all of them are right."""

    def draft(carry: tuple[Search, Cached], _: None) -> tuple[Any, Array]:
        (search, cache), model = carry, ensemble.models()[-1]  # A module that sows must belong to this trace.
        output, cache = cache.step(model, search.last, search.parents, search.positions)
        search = search.advance(_logits(ensemble, [model], [output]))
        return (search, cache), search.last[:, 0]

    (_, cache), drafts = jax.lax.scan(draft, (search, cache), length=search.options.draft_tokens + 1)
    return drafts[:-1].T, cache


def _looked_up(search: Search, cache: Cached) -> Int[Array, "batch count"]:
    """In the source, the prompt and the output so far."""
    parts = [search.constraints.starts[:, None], search.tokens.reshape(len(search.last), -1)]
    text = jnp.concatenate([cache.source.tokens, *parts] if cache.source else parts, axis=1)
    ends = text.shape[1] - parts[1].shape[1] + search.positions
    return speculative.from_ngrams(text, ends, search.options.draft_tokens)


def _logits(ensemble: Ensemble, models: list[Transformer], outputs: list[Output]) -> Float[Array, "batch beams vocab"]:
    logits = [
        constrain(model.head.of_few(output) if ensemble.is_thin(model.config) else model.head(output), "batch")
        for model, output in zip(models, outputs, strict=True)
    ]
    return logits[0] if len(logits) == 1 else mean_probability([jax.nn.log_softmax(one) for one in logits])
