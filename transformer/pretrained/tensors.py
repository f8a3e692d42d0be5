"""A published model's tensors, read one at a time."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

from transformer.errors import UserError, one_line

Readers = dict[str, tuple[Callable[[], np.ndarray], str, int]]  # With the tensor's type and its dimensions.

_TYPES = {"BF16": "bfloat16", "F16": "float16"}


class Tensors(Mapping[str, np.ndarray]):
    """In their own types, by their names without `prefix`."""

    def __init__(self, files: Sequence[Path], prefix: str) -> None:
        self._readers: Readers = {}
        for file in files:
            try:
                readers = _in_safetensors(file) if file.suffix == ".safetensors" else _in_pytorch(file)
            except Exception as error:  # Each format reports a bad file in its own ways.
                cause = one_line(error, 200)
                raise UserError(
                    f"{file} is damaged, or holds more than tensors ({cause}). Nothing in it was run. "
                    "If it is cut short, or is a Git LFS pointer, fetch it again."
                ) from None
            self._readers |= {name.removeprefix(prefix): read for name, read in readers.items()}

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

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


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


def _in_pytorch(file: Path) -> Readers:
    import zipfile

    import torch

    # Files from before PyTorch 1.6 are no zips, and cannot be mapped.
    tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))

    def read(name: str) -> np.ndarray:
        tensor = tensors[name].detach()
        is_bfloat16 = tensor.dtype == torch.bfloat16  # PyTorch gives NumPy no such type.
        return tensor.float().numpy().astype(ml_dtypes.bfloat16) if is_bfloat16 else tensor.numpy()

    return {
        name: (functools.partial(read, name), str(x.dtype).removeprefix("torch."), x.ndim)
        for name, x in tensors.items()
    }
