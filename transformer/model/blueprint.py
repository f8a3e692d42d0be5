"""The bridge between NNX modules and plain `jax.jit`, which sees only a dictionary of arrays."""

import dataclasses
from typing import Any

import jax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jaxtyping import ArrayLike, PRNGKeyArray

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
        first_row: ArrayLike = 0,
        remat: bool = False,
    ) -> Transformer:
        """The model with these parameters, with dropout if given a key. Call it under `jax.jit`.

        The modules are built afresh and the compiler drops their unused initial values. So a researcher's module may
        hold constants and random streams, and nothing but parameters is ever passed around or saved.
        """
        model = self._build(dropout_key)
        for name, variable in _variables(model).items():
            variable.set_value(parameters[name])
        model.set_attributes(
            deterministic=dropout_key is None, first_row=first_row, remat=remat, raise_if_not_found=False
        )
        return model

    def _build(self, dropout_key: PRNGKeyArray | None = None) -> Transformer:
        rngs = nnx.Rngs(self.seed, params=self.seed, dropout=0 if dropout_key is None else dropout_key)
        return Transformer(self.config, self.vocab_size, self.max_length, rngs=rngs)


def _variables(model: Transformer) -> dict[str, nnx.Variable]:
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)}
