"""A published encoder on this process's devices, which reads each distinct text once."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from transformer.console import progress_bar
from transformer.data.batch import Example, Examples, Sequences
from transformer.errors import UserError
from transformer.inference.ensemble import Ensemble
from transformer.inference.scoring import packed
from transformer.kernels.matmul import products_in
from transformer.model.blocks import Activations
from transformer.model.masks import mask_between
from transformer.model.state import ModelDef
from transformer.pretrained import generation, weights
from transformer.pretrained.families.registry import ENCODERS
from transformer.pretrained.hub import Repository
from transformer.pretrained.importing import read_config, settled_by
from transformer.pretrained.special_tokens import read_tokenizer
from transformer.pretrained.tensors import Tensors
from transformer.sharding.mesh import local_mesh

Vectors = Float[np.ndarray, "tokens d_model"]
# From the embeddings and each layer's output, a vector for each token. It is a pytree, such as a `Partial`.
Mix = Callable[[list[Activations], Sequences], Activations]

_REMEMBERED_BYTES = 1_000_000_000
_CHARACTERS_AT_ONCE = 100_000


class Encoder:
    """`tensors` are the model's own unless they are given. Only the first `layers` are kept."""

    def __init__(self, repository: Repository, layers: int | None = None, tensors: Tensors | None = None) -> None:
        family, stated, theirs, config = read_config(repository)
        if family.model_type not in ENCODERS:
            raise UserError(f"{repository.name} is a {family.name} model. This metric needs BERT, RoBERTa or XLM-R.")
        self.layers = config.num_encoder_layers if layers is None else layers
        if not 1 <= self.layers <= config.num_encoder_layers:
            raise UserError(f"{repository.name} has the layers 1 to {config.num_encoder_layers}, and not {layers}.")
        self.d_model = config.d_model
        self.family, self.tokenizer = family, read_tokenizer(repository, theirs, generation.with_defaults({}))[0]
        tensors = tensors or Tensors.in_files(repository.weight_files(), family.prefix)
        config = dataclasses.replace(settled_by(tensors, family, config, stated, theirs), dtype="float32")
        whole = ModelDef(config, self.tokenizer.size, config.max_positions, seed=0)
        used = dataclasses.replace(whole, config=dataclasses.replace(config, num_encoder_layers=self.layers))
        every = weights.our_parameters(family, config, tensors, whole.abstract_parameters(local_mesh()), "float32")
        parameters = {name: array for name, array in every if name in used.graph.parameters}
        self._ensemble = Ensemble.of([(used.graph, parameters)], config.max_positions)

    def vectors(self, texts: Sequence[str], mix: Mix) -> list[Vectors]:
        """With those of the first and the last special token. A text past the positions is read in equal parts."""
        room, (before, after) = self._ensemble.max_length - 2, self.tokenizer.special_tokens["source"]
        each = [np.array_split(ids, math.ceil(len(ids) / room) or 1) for ids in self.tokenizer.encode(texts, "source")]
        framed = [[*before, *map(int, part), *after] for parts in each for part in parts]
        examples, found = Examples.of(list(map(Example, framed, framed)), 0), dict[int, Vectors]()
        for indices, batch in packed(self._ensemble, examples):
            source: Any = batch.source
            tokens = np.asarray(_read(self._ensemble, self._ensemble.split_rows(source), mix))[source.segments > 0]
            found |= zip(indices.tolist(), np.split(tokens, np.cumsum(examples.lengths[indices[:-1], 0])), strict=True)
        in_order = (found[index] for index in range(len(framed)))
        read = ([next(in_order) for _ in parts] for parts in each)
        return [np.concatenate([parts[0][:1], *(one[1:-1] for one in parts), parts[-1][-1:]]) for parts in read]


class Remembered:
    """What a function gives for each text. Past a limit of memory, those that were used longest ago are forgotten."""

    def __init__(self, title: str, function: Callable[[list[str]], Sequence[np.ndarray]]) -> None:
        self._title, self._function = title, function
        self.forget()

    def forget(self) -> None:
        self._known, self._bytes = collections.OrderedDict[str, np.ndarray](), 0

    def of_rows(self, rows: Sequence[Sequence[str]]) -> Iterator[list[list[np.ndarray]]]:
        """Some rows at a time, with the value of each text in its place."""
        chunk, new, characters = list[Sequence[str]](), dict[str, None](), 0
        for number, row in enumerate(progress_bar(self._title, rows, delay=2), 1):
            chunk.append(row)
            for text in (text for text in row if text not in self._known and text not in new):
                new[text], characters = None, characters + len(text)
            if characters > _CHARACTERS_AT_ONCE or number == len(rows):
                yield self._looked_up(chunk, list(new))
                chunk, new, characters = [], {}, 0

    def _looked_up(self, rows: list[Sequence[str]], new: list[str]) -> list[list[np.ndarray]]:
        for text, value in zip(new, self._function(new) if new else [], strict=True):
            self._known[text], self._bytes = value, self._bytes + value.nbytes
        for text in (text for row in rows for text in row):
            self._known.move_to_end(text)
        values = [[self._known[text] for text in row] for row in rows]
        while self._bytes > _REMEMBERED_BYTES:
            self._bytes -= self._known.popitem(last=False)[1].nbytes
        return values


@jax.jit
def _read(ensemble: Ensemble, source: Sequences, mix: Mix) -> Float[Array, "batch length d_model"]:
    (model,), mask = ensemble.models(), mask_between(source, source)
    with products_in(np.float32):
        outputs = [model.embedding(source, "source")]
        for layer in model.encoder.layers:
            outputs.append(layer(outputs[-1], mask))
        return mix(outputs, source)
