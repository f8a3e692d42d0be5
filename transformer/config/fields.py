"""What a field's type annotation says: how to convert and check a value, and the key's traits."""

import ast
import dataclasses
import enum
import functools
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar, cast, get_args, get_origin, get_type_hints

from transformer.errors import UserError, suggest
from transformer.plugins import is_plugin

T = TypeVar("T")


class Trait(enum.Flag):
    RUNTIME = enum.auto()  # It says how or where a run is carried out, and changes no result.
    RESUMABLE = enum.auto()  # A resume may change it.
    INHERITED = enum.auto()  # If it is unset, it comes from the run that train.init_from names.
    TUNABLE = enum.auto()  # Trained weights may be used with another value of it.


Runtime = Annotated[T, Trait.RUNTIME | Trait.RESUMABLE]
Resumable = Annotated[T, Trait.RESUMABLE]
Inherited = Annotated[T, Trait.INHERITED]
Tunable = Annotated[T, Trait.TUNABLE]


@dataclasses.dataclass(frozen=True)
class Must:
    """A condition on a field, with the words that finish "it must be"."""

    be: str
    holds: Callable[[Any], object]


@dataclasses.dataclass(frozen=True)
class Choice:
    """One of these names, in any letter case, or a researcher's module:name."""

    names: tuple[str, ...]

    def settle(self, value: str, key: str) -> str:
        if is_plugin(value):
            return value
        known = {name.lower(): name for name in self.names}
        if value.lower() not in known:
            raise UserError(f"{key} is {value!r}. {suggest(value, [*filter(None, self.names), 'module:name'])}")
        return known[value.lower()]


def listed(value: str) -> list[str]:
    """The items of a key that takes several, with commas between."""
    return [item.strip() for item in value.split(",") if item.strip()]


def listed_runs(value: str) -> list[str]:
    """A comma before `name=` separates nothing, since trials have folders such as rotary,seed=1."""
    return [item.strip() for item in re.split(r",(?![\w.]+=)", value) if item.strip()]


def parent_and_teachers(init_from: str, teacher: str) -> list[str]:
    return [name for name in (init_from, *listed_runs(teacher)) if name]


def run_and_checkpoint(name: str) -> tuple[str, str | None]:
    """RUN or RUN@CHECKPOINT."""
    named = re.fullmatch(r"(.+)@(best|last|average|ema|[0-9]+)", name)
    return (named[1], named[2]) if named else (name, None)


def not_a_key(default: Any) -> Any:
    """A field that the code fills in. It has no flag, and is not saved with the keys."""
    return dataclasses.field(default=default, metadata={"is_key": False})


def keys(cls: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(cls) if field.metadata.get("is_key", True)]


def field_types(cls: type) -> dict[str, Any]:
    """Without their traits."""
    return {name: hint for name, (hint, _) in _annotations(cls).items()}


def dotted_keys(cls: type, trait: Trait) -> list[str]:
    """The keys that have this trait, or lie in a group that has it."""
    return [
        f"{group}.{name}"
        for group, (hint, of_group) in _annotations(cls).items()
        if dataclasses.is_dataclass(hint)
        for name, (_, own) in _annotations(cast(type, hint)).items()
        if trait in of_group | own
    ]


@functools.cache
def _annotations(cls: type) -> dict[str, tuple[Any, Trait]]:
    def separated(hint: Any) -> tuple[Any, Trait]:
        base, *marks = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        conditions = [mark for mark in marks if not isinstance(mark, Trait)]
        traits = functools.reduce(Trait.__or__, (mark for mark in marks if isinstance(mark, Trait)), Trait(0))
        return Annotated[base, *conditions] if conditions else base, traits

    hints = get_type_hints(cls, include_extras=True)
    return {field.name: separated(hints[field.name]) for field in keys(cls)}


def defaults(cls: type) -> dict[str, Any]:
    """Of the keys that have one."""
    return {field.name: field.default for field in keys(cls) if field.default is not dataclasses.MISSING}


def values_of(config: Any) -> dict[str, Any]:
    """The inverse of `build`."""
    values = {field.name: getattr(config, field.name) for field in keys(config)}
    return {name: values_of(value) if dataclasses.is_dataclass(value) else value for name, value in values.items()}


def build(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """A dataclass from nested mappings. A missing key takes the field's default."""
    hints = field_types(cls)
    for name in values:
        if name not in hints:
            raise UserError(f"Unknown key {prefix}{name}. {suggest(name, hints)}")
    for field in keys(cls):
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise UserError(f"The config lacks {prefix}{field.name}. Start it from transformer.load_config('base').")
    return cls(**{name: convert(hints[name], value, prefix + name) for name, value in values.items()})


def convert(hint: Any, value: Any, key: str) -> Any:
    """The value as the type `hint`. Text, as a flag gives it, is parsed."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        converted, condition = convert(arguments[0], value, key), arguments[1]
        if isinstance(condition, Choice):
            return condition.settle(converted, key)
        if not condition.holds(converted):
            raise UserError(f"{key} is {value!r}; it must be {condition.be}.")
        return converted
    if origin is Literal:
        known = {str(choice).lower(): choice for choice in arguments}
        if (name := str(value).lower()) in ("0", "1") and True in arguments:
            return _switch(name)
        if name not in known:
            raise UserError(f"{key} is {value!r}. {suggest(str(value), known)}")
        return known[name]
    if origin is tuple and arguments[0] is str and isinstance(value, str):
        return (value,) if value else ()
    if origin is tuple:
        items = re.findall(r"[^\s,;()\[\]]+", str(value)) if isinstance(value, str | int) else value
        return tuple(convert(arguments[0], item, key) for item in (items if isinstance(items, Iterable) else [items]))
    if dataclasses.is_dataclass(hint) and isinstance(value, Mapping):
        return build(hint, value, f"{key}.")  # type: ignore[arg-type]
    description, parse = _PARSERS.get(origin or hint, ("a group of keys", None))
    try:
        return parse(value)  # type: ignore[misc]
    except (KeyError, OverflowError, SyntaxError, TypeError, ValueError):
        raise UserError(f"{key} is {value!r}; it must be {description}.") from None


def _number(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(float(value)):
        raise ValueError
    return float(value)


def _whole_number(value: Any) -> int:
    if not _number(value).is_integer():
        raise ValueError
    return int(_number(value))


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    return str(value) if isinstance(value, numbers.Integral) else os.fspath(value)


def _switch(value: Any) -> bool:
    return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]


def _options(value: Any) -> dict[str, Any]:
    # Through JSON now, so that the values are the same when they come back from config.json.
    return json.loads(json.dumps(dict(ast.literal_eval(value) if isinstance(value, str) else value)))


_PARSERS: dict[Any, tuple[str, Callable[[Any], Any]]] = {
    int: ("a whole number", _whole_number),
    float: ("a finite number", _number),
    bool: ("true or false", _switch),
    str: ("text", _text),
    dict: ("a dictionary of numbers, text and lists", _options),
}
