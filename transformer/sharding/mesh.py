"""Arranges devices as data × fsdp × tensor."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from transformer.config.schema import MeshConfig, ModelConfig
from transformer.errors import UserError
from transformer.sharding.rules import MESH_AXES

Shape = tuple[int, int, int]


def make_mesh(config: MeshConfig, model: ModelConfig, devices: Sequence[Any] | None = None) -> Mesh:
    devices = devices or jax.devices()
    slices = len({device.slice_index for device in devices}) if _is_multislice(devices) else 1
    data, fsdp, tensor = mesh_shape(config, model, len(devices), slices)
    if slices == 1:
        grid = mesh_utils.create_device_mesh((data, fsdp, tensor), devices, allow_split_physical_axes=True)
    else:
        # The network between slices is slow, so it carries only the data axis: one sum of gradients a step.
        grid = mesh_utils.create_hybrid_device_mesh(
            (data // slices, fsdp, tensor), (slices, 1, 1), devices, allow_split_physical_axes=True
        )
    return _mesh(grid)


def data_parallel_mesh(devices: Sequence[Any]) -> Mesh:
    return _mesh(np.array(devices).reshape(-1, 1, 1))


def local_mesh() -> Mesh:
    return data_parallel_mesh(jax.local_devices())


def batch_shards(mesh: Mesh) -> int:
    """Among how many devices the rows of a batch are split."""
    return mesh.shape["data"] * mesh.shape["fsdp"]


def mesh_shape(config: MeshConfig, model: ModelConfig, devices: int, slices: int = 1) -> Shape:
    """The config's sizes with -1 worked out, or a refusal that lists meshes that would work."""
    sizes = (config.data, config.fsdp, config.tensor)
    remaining = max(devices // abs(math.prod(sizes)), 1)
    data, fsdp, tensor = (remaining if size == -1 else size for size in sizes)
    if fault := _fault((data, fsdp, tensor), model, devices, slices):
        options = ", ".join("×".join(map(str, shape)) for shape in working_shapes(model, devices, slices)[:10])
        raise UserError(
            f"The mesh {data}×{fsdp}×{tensor} cannot be used: {fault}. "
            f"These values of mesh.data × mesh.fsdp × mesh.tensor would work: {options}."
        )
    return data, fsdp, tensor


def working_shapes(model: ModelConfig, devices: int, slices: int = 1) -> list[Shape]:
    divisors = [n for n in range(1, devices + 1) if devices % n == 0]
    shapes = [(devices // (fsdp * tensor), fsdp, tensor) for tensor in divisors for fsdp in divisors]
    return [shape for shape in shapes if not _fault(shape, model, devices, slices)]


def _fault(shape: Shape, model: ModelConfig, devices: int, slices: int) -> str | None:
    data, fsdp, tensor = shape
    if math.prod(shape) != devices:
        return f"it has {math.prod(shape)} places, and the number of devices is {devices}"
    if data % slices:
        return f"only mesh.data may cross TPU slices, so it must be a multiple of {slices}"
    for axis, size, key in (("tensor", tensor, "num_heads"), ("tensor", tensor, "d_ff"), ("fsdp", fsdp, "d_model")):
        if getattr(model, key) % size:
            return f"mesh.{axis}={size} does not divide model.{key}={getattr(model, key)}"
    return None


def _is_multislice(devices: Sequence[Any]) -> bool:
    return devices[0].platform == "tpu" and hasattr(devices[0], "slice_index")


def _mesh(grid: np.ndarray) -> Mesh:
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))
