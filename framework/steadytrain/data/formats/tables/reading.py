"""Any table with named columns, detected from its content: JSON, JSON lines, CSV or TSV."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from steadytrain.batching.problems import Problem, bad_row
from steadytrain.config.section import import_function
from steadytrain.data.formats.locating import Locator
from steadytrain.data.formats.tables.columns import Role, assign, plain_name
from steadytrain.data.formats.tables.delimited import delimited_rows, find_header
from steadytrain.data.formats.tables.json_rows import Row, is_json, json_rows
from steadytrain.errors import InputError

Layout = TypeVar("Layout")

_LAYOUTS_REMEMBERED, _ROWS_AHEAD = 1000, 5000


def table_rows(
    path: Path, roles: Mapping[str, Role], locator: Locator
) -> Iterator[Row | Problem] | None:
    """None if the file is not JSON, and has no header that names one of the roles.

    The first role is the column that names the sample's file.
    """
    if is_json(path):
        return json_rows(path)
    header = find_header(path, roles)
    if header is None:
        return None
    columns = assign(header.columns, roles, f"{path}:{header.line}")
    needed = [column for name, column in columns.items() if roles[name].required]
    return delimited_rows(path, header, needed, lambda cell: bool(locator.find(cell.strip(' "'))))


def with_layouts(
    rows: Iterable[Row | Problem],
    ignored: Iterable[str],
    layout_of: Callable[[str, dict[str, list[Any]]], Layout],
) -> Iterator[tuple[str, dict[str, Any], Layout] | Problem]:
    """Each row of JSON may have other columns. `layout_of` sees each column's first values."""
    ahead, alike = list(islice(rows := iter(rows), _ROWS_AHEAD)), defaultdict(list)
    for _, values in (row for row in ahead if not isinstance(row, Problem)):
        alike[tuple(values)].append(values)
    layouts: dict[tuple[str, ...], Layout] = {}
    faults: dict[tuple[str, ...], str] = {}
    left_out = set(map(plain_name, ignored))
    for row in chain(ahead, rows):
        if isinstance(row, Problem):
            yield row
            continue
        source, values = row
        if (columns := tuple(values)) in faults:
            yield bad_row(source, faults[columns])
            continue
        if (layout := layouts.get(columns)) is None:
            try:
                kept = [name for name in columns if plain_name(name) not in left_out]
                seen = alike.get(columns, [values])
                layout = layout_of(source, {name: [each[name] for each in seen] for name in kept})
            except InputError as error:
                if not layouts:  # every row would raise the same error
                    raise
                fault = str(error).removeprefix(f"{source}: ")
                if columns in alike:  # each such row would be judged by the same values
                    faults[columns] = fault
                yield bad_row(source, fault)
                continue
            if len(layouts) < _LAYOUTS_REMEMBERED:
                layouts[columns] = layout
        yield source, values, layout


def plain_columns(columns: Mapping[str, list[Any]]) -> list[str]:
    """Omits lists: beside a "text" column, a list of timed "words" is not the transcript."""
    return [name for name, values in columns.items() if not isinstance(values[0], list)]


def own_rows(reader: str, path: Path, example: str) -> Iterator[Row | Problem]:
    rows = import_function(reader)(path)
    if not isinstance(rows, Iterable):
        raise InputError(f"data.reader={reader} should yield a dict for each sample.")
    for number, row in enumerate(rows, 1):
        source = f"{path} (row {number} from {reader})"
        if isinstance(row, Mapping):
            yield source, {str(k): str(v) if isinstance(v, Path) else v for k, v in row.items()}
        else:
            yield bad_row(source, f"yield a dict such as {example}.")
