"""The compiled functions of an ensemble. They say when they are compiling, and a command traces each only once.

JAX finds a program in its compilation cache only after tracing it, which for a deep model takes seconds. So a command
keeps the traces beside that cache. A Python program does not, because it may have changed the model or the library.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib

from transformer import storage
from transformer.console import waiting
from transformer.inference.ensemble import Ensemble

_MOST_TRACES = 500
_compiling = threading.Lock()  # Two decode states need the same program at the same time.
_traces: list[tuple[Path, str]] = []  # Their folder and what they all depend on, once they are kept.


def keep_traces() -> None:
    folder = jax.config.values["jax_compilation_cache_dir"]
    if folder and "://" not in folder and jax.config.values["jax_enable_compilation_cache"]:
        source = [(file, file.stat().st_mtime_ns) for file in sorted(Path(__file__).parents[1].rglob("*.py"))]
        settings = {name: value for name, value in jax.config.values.items() if "cache" not in name}
        versions = jax.__version__, jaxlib.__version__, flax.__version__  # type: ignore[attr-defined]
        _traces[:] = [(Path(folder, "traces"), repr([source, versions, settings]))]


class Program:
    """As `jax.jit`, for a function of an ensemble and other arrays. Its keyword arguments are static."""

    def __init__(self, purpose: str, function: Callable[..., Any], donated: tuple[int, ...] = ()) -> None:
        self.purpose, self._function, self._donated = purpose, function, donated

    def __call__(self, ensemble: Ensemble, *arguments: Any, **static: Any) -> Any:
        leaves, tree = jax.tree.flatten((ensemble, *arguments))
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        only = ensemble.mesh.size == 1 and leaves[0].sharding  # Then NumPy's arrays share a program with JAX's.
        kinds = tuple((one.shape, one.dtype, only or getattr(one, "sharding", None)) for one in leaves)
        with _compiling:
            executable = compiled(self, tree, kinds, precision, **static)
        return executable(ensemble, *arguments)

    def lower(self, ensemble: Ensemble, *arguments: Any, **static: Any) -> jax.stages.Lowered:
        """With split weights, the model's constraints on its activations apply."""

        def on_its_mesh(ensemble: Ensemble, *arguments: Any) -> Any:
            mesh = ensemble.mesh.abstract_mesh
            with jax.sharding.use_abstract_mesh(mesh) if ensemble.is_split else contextlib.nullcontext():
                return self._function(ensemble, *arguments, **static)

        file = self._trace_file(ensemble, arguments, static)
        function = _traced_once(on_its_mesh, file, ensemble, *arguments) if file else on_its_mesh
        function.__name__ = self._function.__name__
        return jax.jit(function, donate_argnums=self._donated).lower(ensemble, *arguments)

    def _trace_file(self, ensemble: Ensemble, arguments: Any, static: Any) -> Path | None:
        """A researcher's code may have changed, and a trace for several devices belongs to their layout."""
        if not _traces or ensemble.mesh.size > 1 or any(graph.config.plugins for graph in ensemble.graphs):
            return None
        if any(getattr(one, "processors", ()) for one in (*static.values(), *map(_options_of, arguments))):
            return None
        (folder, common), device = _traces[0], ensemble.mesh.devices.flat[0]
        models = [(graph.config, graph.most_positions) for graph in ensemble.graphs]
        shapes = [(one.shape, one.dtype) for one in jax.tree.leaves((ensemble, arguments))]
        own = self._function.__name__, models, ensemble.dtype, ensemble.has_draft, device.platform, device.device_kind
        key = repr([common, own, shapes, jax.tree.structure(arguments), static])
        return folder / hashlib.sha256(key.encode()).hexdigest()


def program(purpose: str, donated: tuple[int, ...] = ()) -> Callable[[Callable[..., Any]], Program]:
    return lambda function: Program(purpose, function, donated)


@functools.lru_cache(256)
def compiled(program: Program, tree: Any, kinds: Any, precision: str | None, **static: Any) -> jax.stages.Compiled:
    leaves = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype, sharding in kinds]
    with waiting(f"Compiling {program.purpose}"):
        return program.lower(*tree.unflatten(leaves), **static).compile()


def forget_all() -> None:
    """With JAX's own programs."""
    compiled.cache_clear()
    jax.clear_caches()


def _options_of(argument: Any) -> Any:
    return getattr(getattr(argument, "search", None), "options", None)


def _traced_once(function: Callable[..., Any], file: Path, *arguments: Any) -> Callable[..., Any]:
    if (content := _read_whole(file)) is None:
        tree: Any = jax.tree.structure(arguments)
        leaves, found = jax.tree.leaves(arguments), list[Any]()

        def of_leaves(*leaves: Any) -> list[Any]:
            found[:] = jax.tree.flatten(function(*tree.unflatten(leaves)))
            return found[0]

        content = pickle.dumps((jax.export.export(jax.jit(of_leaves))(*leaves).serialize(), found[1]))
        with contextlib.suppress(OSError):  # A cache that cannot be written costs only time.
            storage.write_whole(file, hashlib.sha256(content).digest() + content)
            for old in sorted(file.parent.iterdir(), key=os.path.getmtime)[:-_MOST_TRACES]:
                old.unlink()
    trace, results = pickle.loads(content)
    exported = jax.export.deserialize(trace)
    return lambda *arguments: results.unflatten(exported.call(*jax.tree.leaves(arguments)))


def _read_whole(file: Path) -> bytes | None:
    """What follows its checksum, unless it is absent or damaged."""
    with contextlib.suppress(OSError):
        if (saved := file.read_bytes())[:32] == hashlib.sha256(saved[32:]).digest():
            return saved[32:]
    return None
