"""A warm start takes the keys that its source's weights depend on, unless they are overridden."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from steadytrain.config.changes import flatten
from steadytrain.config.files import ConfigFiles
from steadytrain.config.overrides import escaped, section_of


@dataclass(frozen=True)
class Source:
    """The run that `run.init_from` names."""

    values: Mapping[str, Any]
    keys: Iterable[str]
    """The dotted keys and sections to inherit."""

    def files_of_classes(
        self, defaults: Mapping[str, Any], files: ConfigFiles
    ) -> dict[str, list[str]]:
        """By group: the options that name the source's class, if that is not the default one."""
        found = {}
        for group in self.keys:
            target = _target(self.values.get(group))
            if target and target != _target(defaults.get(group)):
                found[group] = [o for o in files.options(group) if _names(files, group, o, target)]
        return {group: options for group, options in found.items() if options}

    def fill(self, values: dict[str, Any], defaults: Mapping[str, Any], chosen: set[str]) -> None:
        """Sets each key that is not among `chosen`, and that `values` leave at its default."""
        for key in self.keys:
            holder, name = _holder(self.values, key), key.rpartition(".")[2]
            now, default = _holder(values, key).get(name), _holder(defaults, key).get(name)
            if name not in holder:
                continue
            if not isinstance(stored := escaped(holder[name]), dict):
                if now == default:
                    section_of(values, key)[name] = stored
            elif _target(now) in (None, _target(stored)):
                is_picked, default = key in chosen, default or {}
                own = {k: v for k, v in (now or {}).items() if is_picked or v != default.get(k)}
                section_of(values, key)[name] = stored | own
            elif now == default and key not in chosen:  # a class that no file names
                section_of(values, key)[name] = stored


def _holder(values: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    for part in key.split(".")[:-1]:
        values = values.get(part) or {}
    return values


def _target(section: Any) -> str | None:
    return section.get("_target_") if isinstance(section, Mapping) else None


def _names(files: ConfigFiles, group: str, option: str, target: str) -> bool:
    return target in (value for _, value in flatten(files.contents(f"{group}/{option}")))
