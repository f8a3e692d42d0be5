"""A researcher's objectives, optimizers, layers and callbacks, right and wrong. They use only the public interface."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import transformer

LINES = []


def objective(model, batch, options):
    logits = model.head(model(batch.source, batch.target))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
    return transformer.Loss(total=(losses * batch.weights).sum(), weight=batch.weights.sum(), metrics={})


def per_sentence(model, batch, options):
    """Its weight is not the number of tokens."""
    loss, sentences = transformer.cross_entropy(model, batch), batch.target.segments.max(axis=1).sum()
    return transformer.Loss(options["factor"] * loss.total, sentences, {"length": loss.weight})


def adam(learning_rate, options):
    return optax.adam(learning_rate, options["b1"], 0.98, 1e-9)


def noisy_sgd(learning_rate, options):
    """Its state has a random key, a small type and an empty array."""
    odd = optax.GradientTransformation(lambda _: (jnp.ones(3, bool), jnp.zeros(0)), lambda u, s, p=None: (u, s))
    return optax.chain(
        optax.add_noise(1e-3, 0.5, key=0), odd, optax.sgd(learning_rate, 0.9, accumulator_dtype="bfloat16")
    )


def halving(config):
    return lambda count: config.learning_rate * config.options["factor"] ** count


def remember(step, metrics):
    LINES.append((step, metrics))


def failing_callback(step, metrics):
    raise ConnectionError("the tracker is down")


class SowingLayer(transformer.EncoderLayer):
    """Its auxiliary loss pulls a parameter towards its depth, and it counts its calls."""

    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.depth = config.layer_index + 1
        self.pulled = nnx.Param(jnp.zeros(()))
        self.calls = nnx.Variable(0)
        self.norm = nnx.BatchNorm(config.d_model, rngs=rngs)

    def __call__(self, x, mask):
        self.calls[...] += 1
        self.sow(transformer.AuxiliaryLoss, "pull", (self.pulled[...] - self.depth) ** 2)
        self.sow(transformer.Metric, "depth", self.depth)
        self.sow(transformer.Metric, "calls", self.calls[...])
        return super().__call__(self.norm(x, mask=mask.query_segments[..., None] > 0), mask)


class UnreadLayer(transformer.EncoderLayer):
    def __call__(self, x, mask):
        self.sow(nnx.Intermediate, "balance", x.mean())
        return super().__call__(x, mask)


class SowsAnArray(transformer.EncoderLayer):
    def __call__(self, x, mask):
        self.sow(transformer.AuxiliaryLoss, "balance", x.mean(-1))
        return x


class SowsATakenName(transformer.EncoderLayer):
    def __call__(self, x, mask):
        self.sow(transformer.Metric, "loss", x.mean())
        return x


class ReturnsAPair(transformer.EncoderLayer):
    def __call__(self, x, mask):
        return x, x.mean()


class LacksTheMask(transformer.EncoderLayer):
    def __call__(self, x):
        return x


class Crashes(transformer.EncoderLayer):
    def __call__(self, x, mask):
        return x @ jnp.ones((3, 3))


class HasWrongAxes(transformer.EncoderLayer):
    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.w = nnx.Param(jnp.zeros(4), axes=("specialists",))


class HasTwoSplitAxes(transformer.EncoderLayer):
    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.w = nnx.Param(jnp.zeros((2, 2, 2)), axes=("heads", "embed", "mlp"))


class GivesNoWeights(nnx.Module):
    def __init__(self, config, role, *, rngs):
        pass

    def __call__(self, q, k, v, mask, query_positions, key_positions):
        return jax.nn.softmax(q @ k.mT) @ v


def gives_a_number(model, batch, options):
    return model(batch.source, batch.target).mean()


def gives_every_loss(model, batch, options):
    return transformer.Loss(model(batch.source, batch.target).mean(-1), 1)


def changes_its_options(model, batch, options):
    options["seen"] = True


def gives_nothing(*arguments):
    pass


def there_and_back(record, tokenizer, rng, options):
    source, target = tokenizer.framed([record["source"], record["target"]], "target")
    yield transformer.Example(source, target, [0] + [1] * (len(target) - 1), {"ids": target})
    yield transformer.Example(target, source, options["back"], {"ids": source})


def gives_text(record, tokenizer, rng, options):
    return [transformer.Example(record["source"], record["target"])]


def gives_few_weights(record, tokenizer, rng, options):
    return [transformer.Example([5], [6, 7, 8], [1, 1])]


def gives_no_source(record, tokenizer, rng, options):
    return [transformer.Example([], [6])]


def copied_words(hypotheses, references, sources):
    return [len(set(one.split()) & set(source.split())) for one, source in zip(hypotheses, sources, strict=True)]


_falling = iter([1.0, 3.0, 2.0, 2.5, 2.5, 2.5])


def peaks_early(hypotheses, references, sources):
    return next(_falling)
