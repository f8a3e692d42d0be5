"""Finds a researcher's source files, and lets Python import them from a folder that is not on `sys.path`.

A whole folder on `sys.path` would also answer the imports that libraries try, such as JAX's `import libtpu`. So a
folder serves only the module that the user names, and those that its source imports.
"""

import ast
import contextlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from transformer.errors import UserError

Files = dict[str, Path]  # By their place under the folder that they are imported from, such as examples/focal_loss.py.


class _Finder(dict[str, list[str]]):
    """The folders in which each top-level module may be found. Python asks it last, so installed packages win."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self[name]) if name in self else None


_FINDER = _Finder()
_last_seen: dict[Path, bytes] = {}


def source_files(module: str, folders: Sequence[Path] = ()) -> Files:
    """A module's file and those of the researcher's modules that it imports. None of them is run."""
    top, folders = module.partition(".")[0], [Path.cwd(), *folders]
    importlib.invalidate_caches()
    if top not in sys.modules and not _places(top, folders):
        raise UserError(f"No module named {top!r}")
    return _follow([module], folders, own_package=top)


def neighbours(script: Path) -> Files:
    """The researcher's modules that a config file imports."""
    return _follow(list(_imported_by(script, "")), [script.absolute().parent, Path.cwd()])


def allow(files: Files) -> None:
    for name, file in files.items():
        _FINDER[Path(name).parts[0].removesuffix(".py")] = [str(file).removesuffix(name)]
    if not any(finder is _FINDER for finder in sys.meta_path):
        sys.meta_path.append(_FINDER)


def forget_if_edited(files: Files) -> None:
    """So that the code that runs is the code on disk, which a cache's key and a workdir's copy are made from."""
    contents = {file: file.read_bytes() for file in files.values()}
    if any(_last_seen.get(file, content) != content for file, content in contents.items()):
        for name, file in files.items():
            sys.modules.pop(name.removesuffix(".py").removesuffix("/__init__").replace("/", "."), None)
            with contextlib.suppress(OSError):  # Its bytecode is judged by a time in whole seconds.
                Path(importlib.util.cache_from_source(str(file))).unlink()
    _last_seen.update(contents)


@contextlib.contextmanager
def allowing(files: Files) -> Iterator[None]:
    """Forgets the modules afterwards, because the next config may have a neighbour of the same name."""
    allowed, imported = dict(_FINDER), set(sys.modules)
    allow(files)
    try:
        yield
    finally:
        tops = _FINDER.keys() - allowed.keys()
        for name in [name for name in sys.modules.keys() - imported if name.partition(".")[0] in tops]:
            del sys.modules[name]
        for name in tops:
            del _FINDER[name]


def _follow(modules: list[str], folders: Sequence[Path], own_package: str = "") -> Files:
    files: Files = {}
    for module in modules:  # The list grows as imports are found.
        top, *below = module.split(".")
        for place in _places(top, folders):
            if top == "transformer" or (top != own_package and _is_installed(place)):
                continue
            stems = [place.joinpath(*below[:depth]) for depth in range(len(below) + 1)]
            for file in (one for stem in stems for one in (stem / "__init__.py", stem.with_suffix(".py"))):
                name = file.relative_to(place.parent)
                if name.as_posix() not in files and file.is_file():
                    files[name.as_posix()] = file
                    modules += _imported_by(file, ".".join(name.parent.parts))
    return files


def _places(top: str, folders: Sequence[Path]) -> list[Path]:
    """A top-level module's file without its suffix, or a package's folders."""
    try:
        spec = importlib.util.find_spec(top) or PathFinder.find_spec(top, list(map(str, folders)))
    except ValueError:  # A notebook's __main__ has no file.
        return []
    if spec and spec.submodule_search_locations is not None:
        return list(map(Path, spec.submodule_search_locations))
    return [Path(str(spec.origin)).with_suffix("")] if spec and spec.has_location else []


def _is_installed(place: Path) -> bool:
    """Some environments are folders of links to the installed packages."""
    real = (place if place.is_dir() else place.with_suffix(".py")).resolve()
    parts = {*place.parts, *real.parts}
    return place.is_relative_to(sysconfig.get_path("stdlib")) or bool({"site-packages", "dist-packages"} & parts)


def _imported_by(file: Path, package: str) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ImportError):  # Importing the file will report these.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)
