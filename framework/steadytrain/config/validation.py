"""Check plain values against a schema, and explain the first mistake in one message."""

import difflib
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from steadytrain.config.groups import SHIPPED_CONF
from steadytrain.config.section import Component, import_class
from steadytrain.errors import InputError, NotWholeNumberError, abridge, suggest

S = TypeVar("S", bound=BaseModel)


def validate(schema: type[S], values: Mapping[str, Any], prefix: str = "") -> S:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        first, *others = error.errors()
        # Each member of a union has an error. A validator's own message says the most.
        worded = (e for e in others if e["type"] == "value_error" and key_of(e) == key_of(first))
        telling = first if first["type"] == "value_error" else next(worded, first)
        kind = NotWholeNumberError if telling["type"] == "int_from_float" else InputError
        raise kind(_explain(telling, schema, prefix)) from None


def key_of(error: ErrorDetails) -> str:
    # In a union, pydantic adds the member that it tried, such as list[str].
    return ".".join(takewhile(lambda part: "[" not in part, map(str, error["loc"])))


def _explain(error: ErrorDetails, schema: type[BaseModel], prefix: str) -> str:
    key = ".".join(filter(None, [prefix, key_of(error)]))
    context, value = error.get("ctx", {}), error["input"]
    if error["type"] == "unknown_key":
        advice = _option_with(key, context["key"], schema)
        advice = advice or _nearest_key(key, context["key"], context["valid"], schema)
        return f"Unknown config key '{_spelled_out(key, context['key'], value)}'. {advice}"
    if error["type"] == "missing":
        return f"{key} needs a value. Add {key}=..."
    if error["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", context["expected"]) or [context["expected"]]
        return f"{key}={value} is not one of {', '.join(choices)}. {suggest(str(value), choices)}"
    if error["type"] == "model_type":
        return f"{key} is a section, not a value. Set a key inside it, as {key}.KEY=VALUE."
    reason = str(context["error"]) if error["type"] == "value_error" else error["msg"]
    reason = reason.replace("Input should", "it should").rstrip(".")
    if isinstance(value, dict):
        return f"{key}: {reason}." if key else f"{reason}."
    return f"{key}={'null' if value is None else value} is not valid: {reason}."


def _spelled_out(section: str, name: str, values: Mapping[str, Any]) -> str:
    """The whole key as the user typed it, also when its first part is the misspelt one."""
    path, value = [section, name], values.get(name)
    while isinstance(value, dict) and len(value) == 1:
        ((inner, value),) = value.items()
        path.append(str(inner))
    return ".".join(filter(None, path))


def _option_with(group: str, name: str, schema: type[BaseModel]) -> str | None:
    """Advice for a key that another of the group's shipped options has."""
    base = schema.model_fields[group].annotation if group in schema.model_fields else None
    if not (isinstance(base, type) and issubclass(base, Component)):
        return None
    options = []
    for file in sorted((SHIPPED_CONF / group).glob("*.yaml")):
        values = yaml.safe_load(file.read_bytes())
        with suppress(InputError):  # it is for another recipe
            if name in import_class(values.get(group, values)["_target_"], base).model_fields:
                options.append(f"{group}={file.stem}")
    return f"It is a key of {abridge(options)}. Add that, or remove the key." if options else None


def _nearest_key(section: str, name: str, valid: list[str], schema: type[BaseModel]) -> str:
    lead = f"{section}." if section else ""
    misplaced = [key for key in _keys(schema) if key.endswith(f".{name}")]
    if misplaced and not difflib.get_close_matches(name, valid, cutoff=0.8):
        return f"Did you mean '{misplaced[0]}'?"
    if nearest := difflib.get_close_matches(name, valid, n=1, cutoff=0.6):
        return f"Did you mean '{lead}{nearest[0]}'?"
    return f"Choose from: {', '.join(lead + key for key in valid)}."


def _keys(schema: type[BaseModel]) -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from (f"{name}.{key}" for key in _keys(field.annotation))
