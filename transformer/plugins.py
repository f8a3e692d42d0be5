"""A researcher's code, which a config names as module:name, and the Protocol that each kind must follow.

A Protocol's docstring says what the call returns. Error messages quote it, with the signature.
"""

import contextlib
import importlib
import inspect
import linecache
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from transformer import imports
from transformer.errors import RunError, UserError

_WHERE = "The module must be in the current directory or on PYTHONPATH, and is named without .py."
_imported_modules: set[str] = set()
LEARNED_METRICS = {"bertscore": "BERTScore", "comet": "COMET"}  # Before a colon, these name no module.


class Attention(Protocol):
    """the output, [batch, heads, queries, d_v], and the weights"""

    def __init__(self, config: Any, role: str, *, rngs: Any) -> None: ...
    def __call__(self, q: Any, k: Any, v: Any, mask: Any, query_positions: Any, key_positions: Any) -> Any: ...


class EncoderLayer(Protocol):
    """an array of x's shape"""

    def __init__(self, config: Any, *, rngs: Any) -> None: ...
    def __call__(self, x: Any, mask: Any) -> Any: ...


class DecoderLayer(Protocol):
    """an array of x's shape"""

    def __init__(self, config: Any, *, rngs: Any) -> None: ...
    def __call__(self, x: Any, mask: Any, memory: Any, memory_mask: Any) -> Any: ...


class Task(Protocol):
    """any number of transformer.Example"""

    def __call__(self, record: Mapping[str, str], tokenizer: Any, rng: Any, options: Mapping[str, Any]) -> Any: ...


class Transform(Protocol):
    """(source, target) or None"""

    def __call__(self, source: str, target: str, rng: Any) -> tuple[str, str] | None: ...


class Objective(Protocol):
    """a transformer.Loss of scalars: total, weight and metrics"""

    def __call__(self, model: Any, batch: Any, options: Mapping[str, Any]) -> Any: ...


class Optimizer(Protocol):
    """an optax transformation"""

    def __call__(self, learning_rate: Any, options: Mapping[str, Any]) -> Any: ...


class Schedule(Protocol):
    """an optax schedule, from a step's number to its rate"""

    def __call__(self, config: Any) -> Any: ...


class Metric(Protocol):
    """a finite number, or one for each sentence"""

    def __call__(self, hypotheses: list[str], references: list[str] | None, sources: list[str] | None) -> Any: ...


class Callback(Protocol):
    """nothing"""

    def __call__(self, step: int, metrics: dict[str, float]) -> None: ...


class Processor(Protocol):
    """the scores, which are one hypothesis's log-probabilities of its next token"""

    def __init__(self, tokenizer: Any) -> None: ...
    def start(self, source: str) -> Any: ...
    def __call__(self, state: Any, scores: Any, written: Any) -> Any: ...
    def update(self, state: Any, token: Any) -> Any: ...


_MODULES = {"model.attention": Attention, "model.encoder_layer": EncoderLayer, "model.decoder_layer": DecoderLayer}
_PROTOCOLS: dict[str, Any] = _MODULES | {
    "data.task": Task,
    "data.transform": Transform,
    "train.objective": Objective,
    "train.callbacks": Callback,
    "optimizer.name": Optimizer,
    "optimizer.schedule": Schedule,
    "metric": Metric,
    "decode.processors": Processor,
}


def is_plugin(value: str) -> bool:
    return re.fullmatch(r"[\w.]+:\w+", value) is not None and value.partition(":")[0].lower() not in LEARNED_METRICS


def load(key: str, reference: str) -> Any:
    """Imports what a key names, and checks that it can be called as the key's Protocol says."""
    module_name, _, name = reference.partition(":")
    _imported_modules.add(module_name)
    imports.allow(source_files(reference))
    try:
        with explaining_mistakes(sparing=ImportError):
            module = importlib.import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise UserError(f"Cannot import {reference}: {error}. {_WHERE}") from error
    if not hasattr(module, name):
        raise refusal(key, reference, f"is not defined in {module_name}")
    found, protocol = getattr(module, name), _PROTOCOLS[key]
    arguments = _arguments(protocol.__call__)
    if key in _MODULES:
        from flax import nnx

        if not (isinstance(found, type) and issubclass(found, nnx.Module)):
            raise refusal(key, reference, "is another class" if isinstance(found, type) else f"is {describe(found)}")
        _require_accepts(key, reference, found.__init__, "self", *_arguments(protocol.__init__)[:-1], rngs=None)
        if not any("__call__" in vars(base) for base in found.__mro__):
            raise refusal(key, reference, "has no __call__")
        _require_accepts(key, reference, found.__call__, "self", *arguments)
    elif protocol is Processor:
        for method in ("__init__", "start", "__call__", "update"):
            if not (isinstance(found, type) and any(method in vars(base) for base in found.__mro__[:-1])):
                raise refusal(key, reference, f"has no method {method}")
            _require_accepts(key, reference, getattr(found, method), "self", *_arguments(getattr(protocol, method)))
    elif callable(found):
        _require_accepts(key, reference, found, *arguments, **dict.fromkeys(extras_of(found) * (protocol is Objective)))
    else:
        raise refusal(key, reference, f"is {describe(found)}")
    return found


def extras_of(objective: Any) -> list[str]:
    """An objective gets the rejected targets, and the model as training began, if it has parameters of these names."""
    return [name for name in ("rejected", "reference") if name in inspect.signature(objective).parameters]


def refusal(key: str, reference: str, fault: str) -> UserError:
    protocol = _PROTOCOLS[key]
    arguments = ", ".join(_arguments(protocol.__call__))
    expected = f"a function of ({arguments}) that returns"
    if key in _MODULES:
        built = ", ".join(_arguments(protocol.__init__)).replace("rngs", "*, rngs")
        expected = f"a subclass of flax.nnx.Module that is built as ({built}), is called as ({arguments}), and returns"
    if protocol is Processor:
        methods = "has start(source) and update(state, token)"
        expected = f"a class that is built as (tokenizer), {methods}, is called as ({arguments}), and returns"
    named = f"The metric {reference}" if key == "metric" else f"{key}={reference}"
    return UserError(f"{named} {fault}. It must be {expected} {protocol.__doc__}.")


def source_files(reference: str, folders: Sequence[Path] = ()) -> imports.Files:
    try:
        return imports.source_files(reference.partition(":")[0], folders)
    except UserError as error:
        raise UserError(f"Cannot import {reference}: {error}. {_WHERE}") from None


def source_code(reference: str) -> dict[str, bytes]:
    """By file name. What is defined in a notebook has no file, so the source of its functions stands for one."""
    module, _, name = reference.partition(":")
    if module != "__main__":
        return {name: file.read_bytes() for name, file in source_files(reference).items()}
    found, sources = getattr(importlib.import_module(module), name, None), []
    for function in filter(inspect.isfunction, [found, *getattr(found, "__dict__", {}).values()]):
        with contextlib.suppress(OSError):  # Python's own prompt keeps no source.
            sources.append(inspect.getsource(function))
    return {f"{module}.{name}.txt": "\n".join(sources).encode()}


def describe(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"an array of shape {list(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


@contextlib.contextmanager
def explaining_mistakes(sparing: type[Exception] = UserError) -> Iterator[None]:
    """Turns an exception that passed through a researcher's code into a message with the lines of that code alone."""
    try:
        yield
    except (UserError, RunError, sparing):
        raise
    except Exception as error:
        theirs = [
            (frame.f_code.co_filename, number)
            for frame, number in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__") in _imported_modules
        ]
        if not theirs:
            raise
        lines = "".join(f"\n  {file}, line {n}: {linecache.getline(file, n).strip()}" for file, n in theirs)
        raise UserError(f"{type(error).__name__}: {error}\nIt came from your own code:{lines}") from error


def _arguments(method: Any) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def _require_accepts(key: str, reference: str, function: Any, /, *arguments: Any, **named: Any) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*arguments, **named)
    except TypeError:
        raise refusal(key, reference, f"takes ({', '.join(signature.parameters)})") from None
