"""How a step's rows fall into microbatches and onto devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from transformer.config.schema import Config
from transformer.data.batch import Batch, RowLengths, Sequences
from transformer.data.loader import Loader
from transformer.data.text_loader import TextLoader
from transformer.sharding.rules import partition, shards

AnyLoader = Loader | TextLoader


class BatchLayout:
    """Arrays are [microbatches, rows, row_length]. Empty rows end a microbatch, so that it divides among the devices.

    A microbatch has the same real rows on any mesh, so a researcher's mean over it is the same too.
    With a reward, there are enough for a row for each sample. The samples are packed, and only the filled ones are run.
    """

    def __init__(self, config: Config, mesh: Mesh, companions: Sequence[RowLengths], fields: Sequence[str]) -> None:
        microbatches, devices = config.train.microbatches, shards("batch", mesh)
        rows = -(-config.rows // (microbatches * devices)) * devices
        self._rows, self._sharding = config.rows, NamedSharding(mesh, partition([None, "batch"], mesh))
        if config.train.reward:
            microbatches = -(-config.train.sampling.prompts * config.train.sampling.samples // rows)
            self._rows = microbatches * rows
        self.shape, self.empty_rows = (microbatches, rows), microbatches * rows - self._rows

        def abstract(source_length: int, length: int) -> Batch:
            def array(length: int, dtype: Any) -> Any:
                return jax.ShapeDtypeStruct((*self.shape, length), dtype, sharding=self._sharding)

            source = Sequences(*[array(source_length, jnp.int32)] * 3) if source_length else None
            ids, numbers = array(length, jnp.int32), array(length, jnp.float32)
            target = Sequences(ids, ids, ids, None if source_length else array(length, bool))
            return Batch(source, target, ids, numbers, dict.fromkeys(fields, numbers))

        self.abstract = tuple(abstract(*lengths) for lengths in (config.row_lengths, *companions))

    def first_row(self, microbatch: Any) -> Any:
        """Where it starts in the global batch."""
        return microbatch * self._rows // self.shape[0]

    def load(self, loader: AnyLoader, step: int) -> tuple[Batch, ...]:
        return self.place(functools.partial(loader.batches, step))

    def place(self, read: Callable[[np.ndarray], tuple[Batch, ...]]) -> tuple[Batch, ...]:
        """The model's batch, and each companion's. It reads only the rows that this process's devices hold."""
        microbatches, places = np.arange(self.shape[0])[:, None], np.arange(self.shape[1])
        indices = self._sharding.addressable_devices_indices_map(self.shape).values()
        mine = np.unique(np.concatenate([places[index[1]] for index in indices if index]))
        rows = np.asarray(self.first_row(microbatches) + mine)
        rows[rows >= self.first_row(microbatches + 1)] = self._rows  # Past the batch's end, so empty.

        def placed(local: np.ndarray) -> Array:
            whole = (*self.shape, local.shape[-1])
            return jax.make_array_from_process_local_data(self._sharding, local.reshape(*rows.shape, -1), whole)

        return jax.tree.map(placed, read(rows.ravel()))
