"""Which of a recipe's keys an option of `sample` or `transcribe` sets."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from steadytrain.config.keys import recipe_keys
from steadytrain.errors import InputError, suggest
from steadytrain.fields import Option
from steadytrain.recipe import recipe_class
from steadytrain.schema import Config

_AS = {"eval": "transcribe"}  # it decodes in the same way


class DeclaredOption(NamedTuple):
    option: Option
    keys: list[str]
    """More than one if the recipe uses the section twice."""
    description: str


class RecipeOptions:
    """Those that fields declare, and any other key of a section that the recipe adds, by its name.

    The second kind is not listed. It serves recipes that were written before `Option` existed.
    """

    def __init__(self, values: Mapping[str, Any], command: str) -> None:
        fixed = tuple(f"{key}." for key in recipe_class(values).config_type.fixed_by_weights)
        self._recipe, self._command = values["recipe"]["name"], command
        self._keys = recipe_keys(values)
        self.declared: dict[str, DeclaredOption] = {}
        self._undeclared: dict[str, list[str]] = {}
        for name, key in self._keys.items():
            section, _, last = name.rpartition(".")
            for option in (
                option for option in key.options if option.command == _AS.get(command, command)
            ):
                entry = DeclaredOption(option, [], key.description)
                self.declared.setdefault(option.name or last, entry).keys.append(name)
            is_added = section and section.partition(".")[0] not in Config.model_fields
            if is_added and not key.options and not f"{name}.".startswith(fixed):
                for alias in dict.fromkeys([last, section] if key.is_path else [last]):
                    self._undeclared.setdefault(alias, []).append(name)

    def has_flag(self, typed: str) -> bool:
        return typed in map(flag, [*self.declared, *self._undeclared])

    def name_of_flag(self, typed: str) -> str:
        """As in argparse, a flag may be cut short while it stays unambiguous."""
        wanted = typed.removeprefix("--").replace("-", "_")
        if wanted in self.declared or wanted in self._undeclared:
            return wanted
        for names in (self.declared, self._undeclared):
            if len(matches := [name for name in names if name.startswith(wanted)]) == 1:
                return matches[0]
            if matches:
                choices = " or ".join(map(flag, matches))
                raise InputError(f"{typed} is ambiguous. Write {choices}.")
        advice = suggest(typed, map(flag, self.declared)) if self.declared else "Remove it."
        raise InputError(
            f"'steadytrain {self._command}' has no option {typed} for recipe={self._recipe}. "
            + advice
        )

    def keys_of(self, name: str) -> list[str]:
        if name in self.declared:
            return self.declared[name].keys
        if len(keys := self._undeclared[name]) > 1:
            raise InputError(f"'{name}' could mean {' or '.join(keys)}. Set that key instead.")
        return keys

    def keys_of_keyword(self, name: str) -> list[str]:
        """For one call of a loaded model, which may have read its files already."""
        paths = [n for n, entry in self.declared.items() if self._keys[entry.keys[0]].is_path]
        if name in paths:
            raise InputError(f"Give {self.keys_of(name)[0]}=PATH to `load`, not '{name}' here.")
        if name not in (names := {*self.declared, *self._undeclared} - set(paths)):
            advice = suggest(name, names) if names else "Remove it."
            raise InputError(f"recipe={self._recipe} has no option '{name}'. {advice}")
        return self.keys_of(name)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
