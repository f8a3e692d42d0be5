"""Arranges devices as data × fsdp × tensor, with axes for experts and for the length where they are used."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh

from transformer.config.schema import Config
from transformer.errors import UserError
from transformer.sharding.rules import MESH_AXES, USUAL_AXES

Shape = dict[str, int]


def make_mesh(config: Config, devices: Sequence[Any] | None = None) -> Mesh:
    devices = devices or jax.devices()
    slices = len({device.slice_index for device in devices}) if _is_multislice(devices) else 1
    shape = mesh_shape(config, len(devices), slices)
    data, *others = shape.values()
    if slices == 1:
        grid = mesh_utils.create_device_mesh((data, *others), devices, allow_split_physical_axes=True)
    else:
        # The network between slices is slow, so it carries only the data axis: one sum of gradients a step.
        grid = mesh_utils.create_hybrid_device_mesh(
            (data // slices, *others), (slices, *[1] * len(others)), devices, allow_split_physical_axes=True
        )
    return _mesh(grid, tuple(shape))


def abstract_mesh(shape: Shape) -> AbstractMesh:
    return AbstractMesh(tuple(shape.values()), tuple(shape), (AxisType.Auto,) * len(shape))


def data_parallel_mesh(devices: Sequence[Any]) -> Mesh:
    return _mesh(np.array(devices).reshape(-1, 1, 1), USUAL_AXES)


def local_mesh() -> Mesh:
    return data_parallel_mesh(jax.local_devices())


def splits_weights(mesh: Mesh) -> bool:
    return mesh.size > mesh.shape["data"]


def mesh_shape(config: Config, devices: int, slices: int = 1) -> Shape:
    """The config's sizes with -1 worked out, or a refusal that lists meshes that would work."""
    sizes = dataclasses.asdict(config.mesh)
    remaining = max(devices // abs(math.prod(sizes.values())), 1)
    shape = _used({axis: remaining if sizes[axis] == -1 else sizes[axis] for axis in MESH_AXES})
    if fault := _fault(shape, config, devices, slices):
        alike = (one for one in working_shapes(config, devices, slices) if one.keys() <= shape.keys())
        options = ["×".join(str(one.get(axis, 1)) for axis in shape) for one in alike][:10]
        raise UserError(
            f"The mesh {'×'.join(map(str, shape.values()))} cannot be used: {fault}. "
            f"These values of {' × '.join(f'mesh.{axis}' for axis in shape)} would work: {', '.join(options)}."
        )
    return shape


def working_shapes(config: Config, devices: int, slices: int = 1) -> list[Shape]:
    shapes = (_used(dict(zip(MESH_AXES, sizes, strict=True))) for sizes in _factors(devices, len(MESH_AXES)))
    return [shape for shape in shapes if not _fault(shape, config, devices, slices)]


def _factors(product: int, count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield (product,)
        return
    for last in (n for n in range(1, product + 1) if product % n == 0):
        yield from ((*others, last) for others in _factors(product // last, count - 1))


def _used(shape: Shape) -> Shape:
    return {axis: size for axis, size in shape.items() if size > 1 or axis in USUAL_AXES}


def _fault(shape: Shape, config: Config, devices: int, slices: int) -> str | None:
    if math.prod(shape.values()) != devices:
        return f"it has {math.prod(shape.values())} places, and the number of devices is {devices}"
    if shape["data"] % slices:
        return f"only mesh.data may cross TPU slices, so it must be a multiple of {slices}"
    model = config.model
    if "expert" in shape and not model.experts:
        return "mesh.expert splits the experts, and model.experts is 0"
    divided = [
        ("tensor", "model.num_heads=", model.num_heads),
        ("tensor", "model.d_ff=", model.d_ff),
        ("fsdp", "model.d_model=", model.d_model),
        ("expert", "model.experts=", model.experts),
        ("sequence", "data.row_length=", config.data.row_length),
        ("sequence", "the length of the decoder's rows, ", config.row_lengths[1]),
    ]
    for axis, name, size in divided:
        if size % shape.get(axis, 1):
            return f"mesh.{axis}={shape[axis]} does not divide {name}{size}"
    return None


def _is_multislice(devices: Sequence[Any]) -> bool:
    return devices[0].platform == "tpu" and hasattr(devices[0], "slice_index")


def _mesh(grid: np.ndarray, axes: tuple[str, ...]) -> Mesh:
    return Mesh(grid, axes, axis_types=(AxisType.Auto,) * len(axes))
