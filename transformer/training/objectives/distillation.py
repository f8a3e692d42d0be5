"""Distillation: the student's target at each token is the mean of its teachers' predictions."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.data.batch import Batch
from transformer.kernels.targets import Targets
from transformer.model.sown import ignoring_sown
from transformer.model.transformer import Transformer


def taught(targets: Targets, batch: Batch, teachers: Sequence[tuple[Transformer, Batch]], weight: float) -> Targets:
    """Each teacher comes with the same examples, in its own framing and as its own architecture reads them."""
    outputs, heads = zip(*(one.head.transformed(_output_for(batch, one, own)) for one, own in teachers), strict=True)
    return targets.replace(teacher_outputs=outputs, teacher_heads=heads, teacher_weight=weight)


def _output_for(student: Batch, teacher: Transformer, batch: Batch) -> Float[Array, "tokens d_model"]:
    output = ignoring_sown(lambda teacher: teacher(batch.source, batch.target), teacher)
    if student.source is None or batch.source is None:  # Prompts move a row's target tokens, but keep their order.
        places = jnp.argsort(~batch.target.is_target, axis=1, stable=True)
        ranks = jnp.maximum(jnp.cumsum(student.target.is_target, axis=1) - 1, 0)
        output = jnp.take_along_axis(output, jnp.take_along_axis(places, ranks, axis=1)[..., None], axis=1)
    return output.reshape(-1, output.shape[-1])
