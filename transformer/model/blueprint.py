"""The bridge between NNX modules and plain `jax.jit`, which sees only a dictionary of arrays."""

import dataclasses
from typing import Any

import jax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jaxtyping import PRNGKeyArray

from transformer.config.schema import Config, Dtype, ModelConfig
from transformer.model.transformer import Transformer
from transformer.sharding.rules import partition

# By path, such as "encoder.layers.0.feed_forward.inner.kernel". Checkpoints store them under the same names.
Parameters = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """All that defines a model but its parameters."""

    config: ModelConfig
    vocab_size: int
    max_length: int
    seed: int

    @classmethod
    def of(cls, config: Config, vocab_size: int) -> "Blueprint":
        return cls(config.model, vocab_size, config.data.max_length, config.seed)

    def in_dtype(self, dtype: Dtype) -> "Blueprint":
        return dataclasses.replace(self, config=dataclasses.replace(self.config, dtype=dtype))

    def initial_parameters(self) -> Parameters:
        return {name: variable.get_value() for name, variable in _variables(self._build()).items()}

    def abstract_parameters(self, mesh: Mesh | AbstractMesh) -> Parameters:
        """Each parameter's shape, type and sharding, with nothing allocated. One with no `axes` is replicated."""
        axes = {}

        def trace() -> Parameters:
            variables = _variables(self._build())
            axes.update({name: getattr(variable, "axes", ()) for name, variable in variables.items()})
            return {name: variable.get_value() for name, variable in variables.items()}

        return {
            name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, partition(axes[name])))
            for name, array in jax.eval_shape(trace).items()
        }

    def bind(
        self,
        parameters: Parameters,
        dropout_key: PRNGKeyArray | None = None,
        **attributes: Any,
    ) -> Transformer:
        """The model with these parameters, with dropout if given a key. Call it under `jax.jit`.

        `attributes` are set on every module that has them: `first_row`, `remat` and `fused_kernel`.

        The modules are built afresh and the compiler drops their unused initial values. So a researcher's module may
        hold constants and random streams, and nothing but parameters is ever passed around or saved.
        """
        model = self._build(dropout_key)
        for name, variable in _variables(model).items():
            variable.set_value(parameters[name])
        model.set_attributes(deterministic=dropout_key is None, raise_if_not_found=False, **attributes)
        return model

    def _build(self, dropout_key: PRNGKeyArray | None = None) -> Transformer:
        rngs: Any = nnx.Rngs(self.seed)
        rngs.params = _Stream(self.seed, tag="params")
        rngs.dropout = _Stream(0 if dropout_key is None else dropout_key, tag="dropout")
        return Transformer(self.config, self.vocab_size, self.max_length, rngs=rngs)


class _Stream(nnx.RngStream):
    """Gives the same keys as its parent, whose way of counting makes tracing quadratic in the number of layers."""

    def __call__(self) -> PRNGKeyArray:
        key, count = _next_key(self.key.get_value(), self.count.get_value())
        self.count.set_value(count)
        return key


_next_key = jax.jit(lambda key, count: (jax.random.fold_in(key, count), count + 1))


def _variables(model: Transformer) -> dict[str, nnx.Variable]:
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)}
