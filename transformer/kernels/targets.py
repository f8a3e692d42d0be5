"""The distribution that each token's prediction should match, over a vocabulary that devices may split."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from transformer.kernels.head import Head

Values = Float[Array, "tokens vocab"]


class VocabularySplit(NamedTuple):
    """Under `jax.shard_map`, the devices along `axis` have equal ranges of the ids, in order."""

    axis: str | None

    @property
    def devices(self) -> int:
        return jax.lax.axis_size(self.axis) if self.axis else 1

    def first(self, size: int) -> Int[Array, ""] | int:
        return size * jax.lax.axis_index(self.axis) if self.axis else 0

    def max(self, values: Values) -> Float[Array, " tokens"]:
        return jax.lax.pmax(values.max(-1), self.axis) if self.axis else values.max(-1)

    def sum(self, values: Values) -> Float[Array, " tokens"]:
        return jax.lax.psum(values.sum(-1), self.axis) if self.axis else values.sum(-1)

    def mean(self, values: Values) -> Float[Array, " tokens"]:
        return jax.lax.pmean(values.mean(-1), self.axis) if self.axis else values.mean(-1)

    def take(self, values: Values, ids: Int[Array, " tokens"]) -> Float[Array, " tokens"]:
        places = (ids - self.first(size := values.shape[-1]))[:, None]
        taken = jnp.take_along_axis(values, places, axis=1, mode="clip")
        return self.sum(jnp.where((places >= 0) & (places < size), taken, 0)) if self.axis else taken[:, 0]

    def softmax(self, logits: Values) -> Values:
        terms = jnp.exp(logits - self.max(logits)[:, None])
        return terms / self.sum(terms)[:, None]


WHOLE = VocabularySplit(None)


def smoothed(
    labels: Int[Array, " tokens"], ids: Int[Array, " vocab"], vocab_size: int, epsilon: float
) -> Float[Array, "tokens vocab"]:
    """Section 5.4: the label has 1 - ε_ls, and ε_ls is spread evenly over the vocabulary."""
    is_label = labels[:, None] == ids
    return jnp.where(is_label, 1 - epsilon, 0) + epsilon / vocab_size


class Targets(struct.PyTreeNode):
    """The smoothed label, mixed with the mean of the teachers' predictions if there are any.

    A teacher is given by its decoder's output and its head, so that its logits too can be made a chunk at a time.
    """

    labels: Int[Array, " tokens"]
    smoothing: float = struct.field(pytree_node=False, default=0.0)
    teacher_outputs: tuple[Float[Array, "tokens _"], ...] = ()
    teacher_heads: tuple[Head, ...] = ()
    teacher_weight: float = struct.field(pytree_node=False, default=1.0)
    split: VocabularySplit = struct.field(pytree_node=False, default=WHOLE)

    def distribution(self, size: int) -> Float[Array, "tokens vocab"]:
        """Over the `size` ids that this device has."""
        ids = self.split.first(size) + jnp.arange(size)
        of_labels = smoothed(self.labels, ids, size * self.split.devices, self.smoothing)
        return self._mixed(of_labels, self._taught()) if self.teacher_heads else of_labels

    def expectation(self, logits: Float[Array, "tokens vocab"]) -> Float[Array, " tokens"]:
        """The sum of `distribution` times the logits, which is quicker without the first."""
        split = self.split
        of_labels = (1 - self.smoothing) * split.take(logits, self.labels) + self.smoothing * split.mean(logits)
        return self._mixed(of_labels, split.sum(self._taught() * logits)) if self.teacher_heads else of_labels

    def _taught(self) -> Float[Array, "tokens vocab"]:
        each = [self.split.softmax(head(x)) for head, x in zip(self.teacher_heads, self.teacher_outputs, strict=True)]
        return sum(each[1:], each[0]) / len(each)

    def _mixed(self, of_labels: Array, of_teachers: Array) -> Array:
        return (1 - self.teacher_weight) * of_labels + self.teacher_weight * of_teachers
