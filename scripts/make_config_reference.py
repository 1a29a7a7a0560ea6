"""Write docs/reference/config.md from the schemas and the shipped YAML files."""

import json
from collections.abc import Iterator
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel

from steadytrain import Config
from steadytrain.config.compose import compose
from steadytrain.config.groups import SHIPPED_CONF, group_options
from steadytrain.recipe import load_recipe

OUT = Path(__file__).parents[1] / "docs/reference/config.md"
OPENING = """# Config reference

Every key, with each shipped recipe's default. [Configuration](../guides/configuration.md) says how
to set them. `python scripts/make_config_reference.py` writes this page from the schemas.
"""
VARIANTS = {"recipe=asr_ctc model=wav2vec2": "model."}
_WORDS = {int: "integer", float: "number", str: "text", Path: "path", NoneType: "null"}
_WORDS |= {bool: "true or false"}


class Key(NamedTuple):
    kind: str
    default: str
    meaning: str


def keys_of(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, Key]]:
    for name, field in type(section).model_fields.items():
        key, value = prefix + (field.alias or name), getattr(section, name)
        if isinstance(value, BaseModel):
            yield from keys_of(value, f"{key}.")
            continue
        described = (getattr(base, "model_fields", {}).get(name) for base in type(section).mro())
        meaning = next((each.description for each in described if each and each.description), "")
        default = value if isinstance(value, str) else json.dumps(value, default=str)
        yield key, Key(kind_of(field.annotation), f"`{default}`", " ".join(meaning.split()))


def kind_of(annotation: Any) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return kind_of(parts[0])
    if origin is Literal:
        return " or ".join(f"`{part}`" for part in parts)
    if origin in (list, dict):
        return "list" if origin is list else "mapping"
    return " or ".join(map(kind_of, parts)) if parts else _WORDS.get(annotation, "see Meaning")


def table(title: str, keys: dict[str, Key]) -> str:
    rows = (f"| `{name}` | {' | '.join(key)} |\n" for name, key in keys.items())
    return f"\n## {title}\n\n| Key | Takes | Default | Meaning |\n|---|---|---|---|\n" + "".join(
        rows
    )


def page() -> str:
    def keys(overrides: str) -> dict[str, Key]:
        config = load_recipe(compose(overrides.split())).config
        return {
            name: key._replace(default="`auto`") if config.is_open(name) else key
            for name, key in keys_of(config)
        }

    recipes = {name: keys(f"recipe={name}") for name in group_options(SHIPPED_CONF)["recipe"]}
    base = load_recipe(compose(["recipe=dit"])).config.model_dump(
        include={"recipe", "trainer", "optim"}
    )
    shared = dict(keys_of(Config(**base)))
    for name, key in shared.items():
        defaults = {recipe: own.pop(name, key).default for recipe, own in recipes.items()}
        each = "<br>".join(f"{recipe}: {default}" for recipe, default in defaults.items())
        values = set(defaults.values())
        shared[name] = key._replace(default=values.pop() if len(values) == 1 else each)
    tables = [table("All recipes", shared)]
    tables += [table(f"`recipe={name}`", own) for name, own in recipes.items()]
    for variant, prefix in VARIANTS.items():
        own = {name: key for name, key in keys(variant).items() if name.startswith(prefix)}
        tables.append(table(f"`{variant}`", own))
    return OPENING + "".join(tables)


if __name__ == "__main__":
    OUT.write_text(page(), encoding="utf-8")
