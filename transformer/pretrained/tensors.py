"""A published model's tensors, read one at a time."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from transformer.errors import UserError, one_line

Readers = dict[str, tuple[Callable[[], np.ndarray], str, int]]  # With the tensor's type and its dimensions.

INSTALL_PYTORCH = (
    "install PyTorch's CPU build, which leaves JAX's CUDA libraries alone: "
    "pip install torch --index-url https://download.pytorch.org/whl/cpu"
)
_TYPES = {"BF16": "bfloat16", "F16": "float16"}


class Tensors(Mapping[str, np.ndarray]):
    """In their own types, by their names without `prefix`."""

    def __init__(self, readers: Readers, prefix: str) -> None:
        self._readers = {name.removeprefix(prefix): read for name, read in readers.items()}

    @classmethod
    def in_files(cls, files: Sequence[Path], prefix: str) -> "Tensors":
        readers: Readers = {}
        for file in files:
            with _explaining_damage(file):
                readers |= _in_safetensors(file) if file.suffix == ".safetensors" else of_pytorch(load_pytorch(file))
        return cls(readers, prefix)

    def __getitem__(self, name: str) -> np.ndarray:
        tensor = self._readers[name][0]()
        if tensor.dtype.name not in ("float16", "bfloat16", "float32", "float64"):
            raise UserError(f"The tensor {name} is {tensor.dtype.name}. Import the model before it was quantised.")
        return tensor

    def dtype_of_matrix(self, name: str) -> str | None:
        _, dtype, dimensions = self._readers[name]
        return dtype if dimensions > 1 else None

    def drop(self, name: str) -> None:
        del self._readers[name]

    def rename(self, new_name: Callable[[str], str]) -> None:
        self._readers = {new_name(name): self._readers[name] for name in sorted(self._readers)}

    def put(self, name: str, tensor: np.ndarray) -> None:
        self._readers[name] = lambda: tensor, "", tensor.ndim

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


@contextlib.contextmanager
def _explaining_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each format reports a bad file in its own ways.
        raise UserError(
            f"{file} is damaged, or holds more than tensors ({one_line(error, 200)}). Nothing in it was run. "
            "If it is cut short, or is a Git LFS pointer, fetch it again."
        ) from None


def _in_safetensors(file: Path) -> Readers:
    from safetensors import safe_open

    def read(name: str) -> np.ndarray:
        # Opened anew, since all that has been read through one mapping stays in memory.
        with safe_open(file, "np") as opened:
            return opened.get_tensor(name)

    with safe_open(file, "np") as opened:
        slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118  It is no dictionary.
        return {
            name: (functools.partial(read, name), _TYPES.get(one.get_dtype(), ""), len(one.get_shape()))
            for name, one in slices.items()
        }


def load_pytorch(file: Path) -> Any:
    """With the loader that builds only tensors and plain values."""
    import zipfile

    if not importlib.util.find_spec("torch"):
        raise UserError(f"{file} is in PyTorch's format. To read it, {INSTALL_PYTORCH}")
    import torch

    with _explaining_damage(file):  # Files from before PyTorch 1.6 are no zips, and cannot be mapped.
        return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))


def of_pytorch(tensors: Mapping[str, Any]) -> Readers:
    import torch

    def read(name: str) -> np.ndarray:
        tensor = tensors[name].detach()
        is_bfloat16 = tensor.dtype == torch.bfloat16  # PyTorch gives NumPy no such type.
        return tensor.float().numpy().astype(ml_dtypes.bfloat16) if is_bfloat16 else tensor.numpy()

    return {
        name: (functools.partial(read, name), str(x.dtype).removeprefix("torch."), x.ndim)
        for name, x in tensors.items()
    }
