"""Infer what a table's columns hold from their names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from steadytrain.errors import AmbiguousTableError, InputError, abridge


@dataclass(frozen=True)
class Role:
    usual: Sequence[str]
    """Groups of space-separated names. A later group counts only if no earlier one matches."""
    key: str | None = None
    """The config key that names the column, for a role that has one."""
    chosen: Sequence[str] = ()
    required: bool = False
    takes_lists: bool = False

    def among(self, columns: Iterable[str]) -> list[str]:
        groups = [list(map(plain_name, self.chosen))] if self.chosen else map(str.split, self.usual)
        named = [(column, plain_name(column)) for column in columns]
        matches = ([column for column, name in named if name in group] for group in groups)
        return next(filter(None, matches), [])


def plain_name(column: str) -> str:
    """'File Name' and 'file_name' are one name, as are 'Duration (s)' and 'duration_s'."""
    return re.sub(r"[\W_]+", "", column).lower()


def words_in(name: str) -> list[str]:
    """'startTime', 'start_time' and 'Start time' all give the same words."""
    return re.findall(r"t10k|[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def ignoring(*columns: str) -> str:
    """The override that ignores these columns, ready to paste."""
    names = ",".join(name if name.isidentifier() else plain_name(name) for name in columns)
    return f"'data.ignore_columns=[{names}]'" if columns[1:] else f"data.ignore_columns={names}"


def assign(columns: Sequence[str], roles: Mapping[str, Role], source: str) -> dict[str, str]:
    """Maps each role that the table has to its column."""
    found = {}
    for name, role in roles.items():
        matches = role.among(columns)
        if len(matches) > 1 and role.key:
            raise AmbiguousTableError(
                f"{source}: more than one column could hold the {name}. Set {role.key} to one of: "
                f"{', '.join(map(str.strip, matches))}."
            )
        if matches:
            found[name] = matches[0]
        elif role.required or role.chosen:
            missing = f"is named {' or '.join(role.chosen)}" if role.chosen else f"holds the {name}"
            choices = abridge(filter(None, map(str.strip, columns)), 20)
            fix = f"Set {role.key} to" if role.key else f"Give the name {role.usual[0]} to"
            raise InputError(f"{source}: no column {missing}. {fix} one of: {choices}.")
    return found
