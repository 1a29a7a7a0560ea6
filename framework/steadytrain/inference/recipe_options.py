"""Which of a recipe's keys an option of `sample` or `transcribe` sets."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from steadytrain.config.keys import recipe_keys
from steadytrain.errors import InputError, suggest
from steadytrain.fields import Option

_AS = {"eval": "transcribe"}  # it decodes in the same way


class DeclaredOption(NamedTuple):
    option: Option
    keys: list[str]
    """More than one if the recipe uses the section twice."""
    description: str


class RecipeOptions:
    """The options that a recipe's fields declare for a command."""

    def __init__(self, values: Mapping[str, Any], command: str) -> None:
        self.recipe, self._keys = values["recipe"]["name"], recipe_keys(values)
        self.declared: dict[str, DeclaredOption] = {}
        for name, key in self._keys.items():
            for option in key.options:
                if option.command == _AS.get(command, command):
                    entry = DeclaredOption(option, [], key.description)
                    short = option.name or name.rpartition(".")[2]
                    self.declared.setdefault(short, entry).keys.append(name)

    def keys_of(self, name: str) -> list[str]:
        """For one call of a loaded model, which may have read its files already."""
        if name not in self.declared:
            advice = suggest(name, self.declared) if self.declared else "Remove it."
            raise InputError(f"recipe={self.recipe} has no option '{name}'. {advice}")
        if self._keys[(keys := self.declared[name].keys)[0]].is_path:
            raise InputError(f"Give {keys[0]}=PATH to `load`, not '{name}' here.")
        return keys


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
