"""From their tensors to our parameters, and back."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from transformer.config.schema import ModelConfig
from transformer.errors import UserError
from transformer.model.state import Arrays
from transformer.pretrained.families.family import Family, Link, Values
from transformer.pretrained.tensors import Tensors

# By whether the source's table and the logits' are the target's.
_TIES = {(True, True): "all", (False, True): "target", (True, False): "inputs", (False, False): "none"}


def drop_stale_head(family: Family, tensors: Tensors, stated: Values) -> None:
    """Where the config says that the head is tied, the file's own is left over from a conversion, and is not used.

    Transformers 5 calls every T5 tied, so there only the scaling of the output tells.
    """
    is_tied = stated.get("tie_word_embeddings", True) and stated.get(
        "scale_decoder_outputs", family.model_type != "mt5"
    )
    has_table = any(name in tensors for name in family.tables.values())
    if is_tied and has_table and family.head in tensors:
        tensors.drop(family.head)


def find_tie(family: Family, tensors: Tensors, has_own_head: bool) -> str:
    """Files repeat a tied table or leave it out, and their configs do not always tell, so the tables are compared."""
    if has_own_head and family.head not in tensors:
        raise UserError(f"The model lacks the tensor {family.head}, though its config has tie_word_embeddings=false.")
    names = _tables(family, tensors)
    target = tensors[names["target"]]
    source, output = (
        names[use] == names["target"] or np.array_equal(tensors[names[use]], target) for use in ("source", "output")
    )
    return _TIES[source, output]


def our_parameters(
    family: Family, config: ModelConfig, tensors: Tensors, wanted: Arrays, dtype: str
) -> Iterator[tuple[str, jax.Array]]:
    """One at a time, with the matrices in `dtype`. Nothing is read unless every tensor is there and accounted for."""
    links = [*family.links(config), *_table_links(_tables(family, tensors), wanted)]
    known = {
        family.head,
        *family.tables.values(),
        *(link.theirs for link in links),
        *[family.bias] * config.output_bias,
    }
    if missing := [link.theirs for link in links if link.theirs not in tensors]:
        raise UserError(f"The model lacks {_some(missing)}, which its config calls for. Fetch the whole of it again.")
    if extra := [name for name in tensors if name not in known and not re.search(family.ignored, name)]:
        raise UserError(f"The model has {_some(extra)}, for which {family.architecture} with its config has no place.")

    def placed(theirs: str, name: str, array: np.ndarray) -> jax.Array:
        if array.shape != wanted[name].shape:
            raise UserError(
                f"The tensor {theirs} gives {name} the shape {list(array.shape)}, "
                f"but the model's config calls for {list(wanted[name].shape)}."
            )
        stored = array.astype(dtype if array.ndim > 1 else np.float32, copy=False)
        return jax.device_put(stored, wanted[name].sharding).block_until_ready()

    for link in links:
        yield from (
            (name, placed(link.theirs, name, array)) for name, array in link.split(tensors[link.theirs]).items()
        )
    if config.output_bias:
        name = "embedding.output_bias"
        bias = tensors[family.bias].ravel() if family.bias in tensors else np.zeros(wanted[name].shape, np.float32)
        yield name, placed(family.bias, name, bias)


def published_dtype(family: Family, config: ModelConfig, tensors: Tensors) -> str:
    """That of its matrices, if they share one of 16 bits."""
    names = [*_tables(family, tensors).values(), *(link.theirs for link in family.links(config))]
    found = {tensors.dtype_of_matrix(name) for name in names if name in tensors} - {None}
    return next((dtype for dtype in ("bfloat16", "float16") if found == {dtype}), "float32")


def their_tensors(family: Family, config: ModelConfig, parameters: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A tied table is written once, as Transformers does."""
    tensors = {family.prefix + link.theirs: link.join(parameters) for link in family.links(config)}
    table = parameters["embedding.table"]
    tensors[family.prefix + family.tables.get("shared", family.tables["target"])] = table
    if is_untied(parameters) or "shared" not in family.tables:
        for use, name in family.tables.items():
            tensors[family.prefix + name] = parameters.get(f"embedding.untied.{use}", table)
        if "shared" in family.tables or "embedding.untied.output" in parameters:
            tensors[family.head] = parameters.get("embedding.untied.output", table)
    if config.output_bias:
        tensors[family.bias] = parameters["embedding.output_bias"][None]
    return {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}


def is_tied_for_them(family: Family, parameters: Mapping[str, Any]) -> bool:
    """Where a family has no table for all uses, its tie_word_embeddings is only about the head."""
    return not is_untied(parameters) if "shared" in family.tables else "embedding.untied.output" not in parameters


def is_untied(parameters: Mapping[str, Any]) -> bool:
    return any(name.startswith("embedding.untied.") for name in parameters)


def _tables(family: Family, tensors: Tensors) -> dict[str, str]:
    """The tensor for each use: its own, or else the one that the file has in its place."""
    present = [name for name in (*family.tables.values(), family.head) if name in tensors]
    if not present:
        raise UserError(f"The model lacks its embeddings, the tensor {next(iter(family.tables.values()))}.")
    own = {use: name for use, name in {**family.tables, "output": family.head}.items() if name in tensors}
    target = own.get("target", present[0])
    return {"source": own.get("source", present[0]), "target": target, "output": own.get("output", target)}


def _table_links(names: dict[str, str], wanted: Arrays) -> Iterator[Link]:
    for use, theirs in names.items():
        if (ours := "embedding.table" if use == "target" else f"embedding.untied.{use}") in wanted:
            yield Link(theirs, (ours,))


def _some(names: list[str]) -> str:
    return f"the tensor {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
