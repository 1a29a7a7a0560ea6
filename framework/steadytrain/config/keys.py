"""The keys of a recipe's schema, with what their types declare."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from steadytrain.config.section import Component, import_class
from steadytrain.errors import InputError
from steadytrain.fields import MayBePath, Option


class Key(NamedTuple):
    is_path: bool
    options: list[Option]
    description: str


def recipe_keys(values: Mapping[str, Any]) -> dict[str, Key]:
    """By dotted name. This imports the classes that `values` name, so check their trust first.

    A class that cannot be imported has no keys here. Validation reports it.
    """
    schema = getattr(_target(values.get("recipe"), object), "config_type", None)
    return dict(_keys(schema, values, "")) if _is_section(schema) else {}


def _keys(schema: Any, values: Any, prefix: str) -> Iterator[tuple[str, Key]]:
    for name, field in schema.model_fields.items():
        key = field.alias or name
        inner = values.get(key) if isinstance(values, Mapping) else None
        if section := _section(field, inner):
            yield from _keys(section, inner, f"{prefix}{key}.")
            continue
        # A subclass that only changes a default keeps the option and the description.
        versions = [b.model_fields[name] for b in schema.mro() if name in _field_names(b)]
        yield (
            f"{prefix}{key}",
            Key(
                _is_path(field.rebuild_annotation()),
                next(filter(None, map(_options, versions)), []),
                next(filter(None, (version.description for version in versions)), ""),
            ),
        )


def _section(field: FieldInfo, values: Any) -> type | None:
    """The class that checks this field's values, if they are a section."""
    declared = next(filter(_is_section, _members(field.annotation)), None)
    if declared is None or (values is None and field.default is None):
        return None
    if values is None and isinstance(field.default, declared):
        return type(field.default)
    return (issubclass(declared, Component) and _target(values, declared)) or declared


def _target(values: Any, base: type) -> type | None:
    if isinstance(values, Mapping) and isinstance(values.get("_target_"), str):
        with suppress(InputError):
            return import_class(values["_target_"], base)
    return None


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def _field_names(kind: type) -> Mapping[str, Any]:
    return getattr(kind, "model_fields", {})


def _members(annotation: Any) -> Iterator[Any]:
    """The types of a union, and the metadata of any that is `Annotated`."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        for part in get_args(annotation):
            yield from _members(part)
    else:
        yield annotation


def _options(field: FieldInfo) -> list[Option]:
    return [part for part in _members(field.rebuild_annotation()) if isinstance(part, Option)]


def _is_path(annotation: Any) -> bool:
    """Whether each value other than null is a path, or a list of paths."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return any(isinstance(part, MayBePath) for part in parts) or _is_path(parts[0])
    if origin in (Union, UnionType, list):
        return bool(parts) and all(_is_path(part) for part in parts if part is not NoneType)
    return isinstance(annotation, type) and issubclass(annotation, PurePath)
