"""Text from the environment is stored as its `${oc.env:NAME}`, so that no file holds a secret."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from steadytrain.fields import MayBePath

KEY = "from_environment"
"""Under `run`: by dotted key, the interpolation that stands for its value."""

_REFERENCE = re.compile(r"\$\{oc\.env:\s*['\"]?(\w+)")
_PLACEHOLDER = re.compile(r"\$\{oc\.env:(\w+)\}")
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|WEBHOOK|(API|ACCESS|PRIVATE)_?KEY", re.I)
_LEAST_LENGTH = 8  # a shorter text may occur anywhere by chance


def interpolations(
    written: Mapping[str, Any], values: Mapping[str, Any], resolve: Callable[[str], Any]
) -> dict[str, str]:
    """For `KEY`, from a config before and after it was resolved. `resolve` reads one key again."""
    texts, found, secrets = dict(leaves(written)), {}, _named_as_secrets()
    used = _variables(_REFERENCE.findall(str(list(texts.values()))))
    for key, value in leaves(values):
        text = texts.get(key, "${")  # a whole section may be an interpolation
        is_interpolated = isinstance(text, str) and "${" in text
        variables = secrets | (used if is_interpolated else {})  # the shell may have put one there
        if isinstance(value, str) and _hidden(value, variables) != value:
            if is_interpolated and revealed(traced := _traced(resolve, key, used)) == value:
                hidden = _hidden(traced, secrets | _long(used))
            else:
                hidden = _hidden(value, variables)
            if hidden != value:
                found[key] = hidden
        elif is_interpolated and _variables(_REFERENCE.findall(text)):  # as through oc.decode
            found[key] = text
    return found


def without_secrets(text: str, interpolated: Mapping[str, str]) -> str:
    """For a log or a message. `interpolated` is a config's `KEY`."""
    variables = _variables(_REFERENCE.findall(" ".join(interpolated.values())))
    return _hidden(text, _long(variables) | _named_as_secrets())


def revealed(text: str) -> str:
    """A variable that is not set keeps its placeholder."""
    return _PLACEHOLDER.sub(lambda match: os.environ.get(match[1], match[0]), text)


def free_text_keys(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, bool]]:
    """Those that could hold a secret, each with whether steadytrain declares it.

    A number, a choice or a class does not. Nor does a path, which the log has to name anyway.
    """
    for name, field in type(section).model_fields.items():
        key, value = prefix + (field.alias or name), getattr(section, name)
        if isinstance(value, BaseModel):
            yield from free_text_keys(value, f"{key}.")
        elif field.alias != "_target_" and _takes_text([field.annotation, *field.metadata]):
            owners = [c for c in type(section).mro() if name in getattr(c, "model_fields", ())]
            yield key, owners[-1].__module__.partition(".")[0].startswith("steadytrain")


def leaves(values: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(values, Mapping | list):
        for name, item in enumerate(values) if isinstance(values, list) else values.items():
            yield from leaves(item, f"{key}.{name}".lstrip("."))
    else:
        yield key, values


def map_leaves(change: Callable[[str, Any], Any], values: Any, key: str = "") -> Any:
    if isinstance(values, Mapping):
        return {k: map_leaves(change, v, f"{key}.{k}".lstrip(".")) for k, v in values.items()}
    if isinstance(values, list):
        return [map_leaves(change, item, f"{key}.{n}") for n, item in enumerate(values)]
    return change(key, values)


def _takes_text(annotations: list[Any]) -> bool:
    flat = list(_flattened(annotations))
    is_text = any(each in (str, Any, dict, list) or _is_model(each) for each in flat)
    return is_text and not any(isinstance(each, MayBePath) for each in flat)


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _flattened(annotations: Any) -> Iterator[Any]:
    for each in annotations:
        yield each
        if (origin := get_origin(each)) is not Literal:
            yield from _flattened(get_args(each)[origin is dict :])


def _variables(names: Any) -> dict[str, str]:
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def _named_as_secrets() -> dict[str, str]:
    found = _variables(filter(_SECRET_NAME.search, os.environ))
    # HF_TOKEN_PATH and TOKENIZERS_PARALLELISM hold none.
    return {name: value for name, value in _long(found).items() if not value.startswith("/")}


def _long(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if len(value) >= _LEAST_LENGTH}


def _traced(resolve: Callable[[str], Any], key: str, variables: Mapping[str, str]) -> str:
    """The key's value while each variable holds its own placeholder.

    This tells the 7 that came from a variable from a 7 that the text has by chance.
    """
    os.environ.update({name: f"${{oc.env:{name}}}" for name in variables})
    try:
        return str(resolve(key))
    finally:
        os.environ.update(variables)


def _hidden(text: str, variables: Mapping[str, str]) -> str:
    names = {value: name for name, value in variables.items() if value in text}
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(pattern, lambda match: f"${{oc.env:{names[match[0]]}}}", text) if names else text
