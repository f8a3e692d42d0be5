"""Everything that a step changes, and how it is named in a checkpoint."""

from typing import Any, NamedTuple

import jax
import optax

from transformer.model.blueprint import Parameters
from transformer.runs.checkpoints import Arrays


class TrainState(NamedTuple):
    parameters: Parameters
    optimizer: optax.OptState
    ema: Parameters | None

    def items(self) -> dict[str, Arrays]:
        """Flat dictionaries, whose names do not depend on how Optax nests its states."""
        return {item: _by_name(tree) for item, tree in self._asdict().items() if tree is not None}

    def filled_from(self, items: dict[str, Arrays]) -> "TrainState":
        def fill(item: str, tree: Any) -> Any:
            return jax.tree.map_with_path(lambda path, _: items[item][_name(path)], tree)

        return TrainState(*(fill(item, tree) for item, tree in self._asdict().items()))


def _by_name(tree: Any) -> Arrays:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _name(path: tuple[Any, ...]) -> str:
    """Such as "mu.embedding.table" or "muon.count"."""
    keys = [key for key in path if not isinstance(key, jax.tree_util.SequenceKey)]
    words = [jax.tree_util.keystr((key,), simple=True) for key in keys]
    return ".".join(word for word in words if not word.startswith("inner_state"))
