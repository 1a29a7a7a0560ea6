"""How a config differs from the one that a run has stored."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from steadytrain.errors import InputError, abridge

_OPEN = (None, "auto")


def changes(
    stored: Mapping[str, Any], config: BaseModel, keys: Iterable[str], free: Iterable[str] = ()
) -> str:
    """The differences in words, or an empty string. `keys` are dotted keys or whole sections."""
    watched, excepted = (tuple(f"{key}." for key in each) for each in (keys, free))
    shown = getattr(config, "to_values", None)  # it has no secrets
    values = shown() if shown else config.model_dump(mode="json")
    chosen = getattr(config, "chosen_by_recipe", ())
    return abridge(
        f"{key} was {_shown(before)} and is now {_shown(after)}"
        for key, before, after in _in_section(stored, config, values, "")
        if f"{key}.".startswith(watched) and not f"{key}.".startswith(excepted)
        if not (key in chosen and after in _OPEN)
    )


def refuse_changes(
    stored: Mapping[str, Any],
    config: BaseModel,
    keys: Iterable[str],
    advice: str,
    free: Iterable[str] = (),
) -> None:
    if found := changes(stored, config, keys, free):
        raise InputError(f"The config does not fit the run: {found}. {advice}")


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", "null" if value is None else value


def _in_section(
    stored: Mapping[str, Any], section: BaseModel, values: Mapping[str, Any], prefix: str
) -> Iterator[tuple[str, Any, Any]]:
    """A key that the schema has gained since is taken to have had its default."""
    for name, field in type(section).model_fields.items():
        if (key := field.alias or name) not in values:
            continue
        if key in stored or field.is_required():
            before = stored.get(key)
        else:
            before = to_jsonable_python(field.get_default(call_default_factory=True))
        if isinstance(inner := getattr(section, name), BaseModel) and isinstance(before, Mapping):
            yield from _in_section(before, inner, values[key], f"{prefix}{key}.")
        else:
            yield from _in_value(before, values[key], f"{prefix}{key}")
    for key in stored:
        if key not in values:
            yield from _in_value(stored[key], None, f"{prefix}{key}")


def _in_value(before: Any, after: Any, key: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        for name in {**before, **after}:
            yield from _in_value(before.get(name), after.get(name), f"{key}.{name}")
        # Replacements are made in order, and hooks run in order.
        was, now = [k for k in before if k in after], [k for k in after if k in before]
        if was != now:
            yield key, f"in the order {was}", f"in the order {now}"
    elif before != after:
        yield key, before, after


def _shown(value: Any) -> str:
    return "null" if value is None else "''" if value == "" else str(value)
