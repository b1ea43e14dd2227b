"""The one way to check a setting: its type annotation is its rule, and attrs' validators apply it.

Put the annotation on a field of a `Settings` dataclass, or call `require("optim.lr", value, Positive)`.
A setting that names a class goes through `bind`, then `build`.
"""

import inspect
import math
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, Union, get_args, get_origin


class SettingError(ValueError):
    """A setting that cannot work. The message names the cause and the fix."""


class Rule:
    """For `Annotated`: the words of a refusal, and any bounds by the names of attrs' validators (gt, le, max_len)."""

    def __init__(self, says: str, **bounds: float) -> None:
        self.says = says
        self.bounds = bounds


Count = Annotated[int, Rule("a whole number above 0", gt=0)]
Whole = Annotated[int, Rule("a whole number, 0 or more", ge=0)]
Positive = Annotated[float, Rule("a number above 0", gt=0)]
NonNegative = Annotated[float, Rule("a number, 0 or more", ge=0)]
Fraction = Annotated[float, Rule("a number from 0 to below 1", ge=0, lt=1)]
Target = Annotated[Mapping[str, Any], Rule("{_target_: module.Name, ...its arguments}")]

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "null"}


def require(key: str, value: Any, kind: Any) -> None:
    """Refuse a `value` that is not of the annotation `kind`."""
    from attrs import validators

    def validator(kind: Any) -> Any:
        origin, parts = get_origin(kind), get_args(kind)
        if origin is Annotated:
            bounds = [getattr(validators, name)(bound) for name, bound in parts[1].bounds.items()]
            return validators.and_(validator(parts[0]), *bounds)
        if origin in (Union, UnionType):
            return validators.or_(*map(validator, parts))
        if origin is Literal:
            return validators.in_(parts)
        if origin in (Sequence, list, tuple):
            filled = validators.and_(validators.instance_of((list, tuple)), validators.min_len(1))
            return validators.deep_iterable(validator(parts[0]), filled)
        if kind in (int, float):
            no_bool = validators.not_(validators.instance_of(bool))
            finite = validators.and_(validators.gt(-math.inf), validators.lt(math.inf))
            return validators.and_(validators.instance_of((int, kind)), no_bool, finite)
        if kind is Any:
            return validators.instance_of(object)
        return validators.instance_of(origin or kind)

    try:
        validator(kind)(None, SimpleNamespace(name=key), value)
    except (TypeError, ValueError):
        shown = "null" if value is None else value
        raise SettingError(f"{key} must be {_words(kind)}. Got {key}={shown}.") from None


def _words(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return parts[1].says
    if origin in (Union, UnionType):
        return ", or ".join(map(_words, parts))
    if origin is Literal:
        listed = ", ".join(map(str, parts))
        return f"one of {listed}" if len(parts) > 1 else listed
    if origin in (Sequence, list, tuple):
        return f"a list, each item {_words(parts[0])}"
    name = getattr(kind, "__name__", kind)
    return _WORDS.get(kind, f"a {name}".lower())


@dataclass(frozen=True)
class Settings:
    """A group of the config, checked when it is made. `prefix` is what its keys begin with there."""

    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for field in fields(self):
            if not isinstance(field.type, str):
                require(self.prefix + field.name, getattr(self, field.name), field.type)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        kinds: dict[str, Any] = {field.name: field.type for field in fields(cls)}
        group = cls.prefix.rstrip(".")
        if not isinstance(values, Mapping):
            raise SettingError(f"{group} is a group of settings ({', '.join(kinds)}), not {values!r}.")
        arguments = {}
        for key, value in values.items():
            if key not in kinds:
                raise SettingError(f"{cls.prefix}{key} is not a setting.\n{group} has: {', '.join(kinds)}.")
            arguments[key] = kinds[key].from_dict(value) if is_dataclass(kinds[key]) else value
        return cls(**arguments)


def bind(key: str, settings: Mapping[str, Any], known: Mapping[str, Any] | None = None) -> partial[Any]:
    """Import the class or function that `_target_` names, unless it is `known`, and bind the other settings to it."""
    if "_target_" not in settings:
        raise SettingError(f"{key} needs a _target_ that names a class or function, as module.Name.")
    target = str(settings["_target_"])
    arguments = {name: value for name, value in settings.items() if name not in ("_target_", "_partial_")}
    try:
        found = known[target] if known and target in known else _import(target)
        return partial(found, **arguments)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        advice = "Name it as module.Name, with the module's folder on PYTHONPATH."
        if isinstance(error, AttributeError):
            advice = "Check how the name is spelled."
        raise SettingError(f"{key}._target_={target} cannot be imported: {error}\n{advice}") from None


def _import(target: str) -> Any:
    from capstan.recipe import target_path  # here, so that an export leaves this function out

    return pkgutil.resolve_name(target_path(target))


def offer(target: partial[Any], **offered: Any) -> partial[Any]:
    """Bind those of `offered` that the target asks for by name, and that its settings leave open."""
    if inspect.isbuiltin(target.func):
        return target
    wanted = inspect.signature(target.func).parameters.keys() - target.keywords.keys()
    return partial(target, **{name: value for name, value in offered.items() if name in wanted})


def build(key: str, target: partial[Any], *arguments: Any, **offered: Any) -> Any:
    """Call what `bind` returned, with what it takes of `offered`."""
    try:
        return offer(target, **offered)(*arguments)
    except SettingError:
        raise
    except (TypeError, ValueError) as error:
        raise SettingError(f"{key} does not fit the arguments of {target.func.__name__}: {error}") from None
