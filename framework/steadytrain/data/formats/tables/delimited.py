"""CSV and TSV, parsed one row at a time so that a stray quote cannot swallow the rows below it."""

import csv
import functools
import logging
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from steadytrain._util.text import numbered_lines
from steadytrain.batching.problems import Problem, bad_row
from steadytrain.data.formats.tables.columns import Role
from steadytrain.data.formats.tables.json_rows import Row

log = logging.getLogger(__name__)

DELIMITERS = "\t;,|"
_LINES_SEARCHED, _LINES_IN_A_CELL = 200, 20
_FILE_NAME = re.compile(r"\w\.(wav|flac|mp3|opus|ogg|sph|png|jpe?g|webp)\b", re.IGNORECASE)
_JOINED = "a quoted cell spans lines that look like rows. If they are rows, remove the quote."


class Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]


def find_header(path: Path, roles: Mapping[str, Role]) -> Header | None:
    """The earliest line that names the most required roles, then the most roles of any kind."""
    best, best_score = None, (0, 0)
    for number, line in islice(numbered_lines(path), _LINES_SEARCHED):
        if _FILE_NAME.search(line) and best:
            break
        for delimiter in DELIMITERS:
            cells = split_cells(line, delimiter)
            met = [
                role
                for role in roles.values()
                if Role(role.usual).among(cells) or role.among(cells)
            ]
            score = (sum(role.required for role in met), len(met))
            if score > best_score and not _FILE_NAME.search(line):
                best, best_score = Header(number, delimiter, cells), score
    return best


def delimited_rows(
    path: Path, header: Header, needed: list[str], is_file: Callable[[str], bool]
) -> Iterator[Row | Problem]:
    """A row must have cells for the `needed` columns, of which the first names its file."""
    delimiter, columns, name = header.delimiter, header.columns, str(path)
    width = max(place for place, column in enumerate(columns, 1) if column)
    places = [columns.index(column) for column in needed]

    def is_row(line: str) -> bool:
        readings = (split_cells(line, delimiter, len(columns)), line.split(delimiter))
        return any(len(cells) > places[0] and is_file(cells[places[0]]) for cells in readings)

    lines, ahead = numbered_lines(path), deque[tuple[int, str]]()
    while entry := ahead.popleft() if ahead else next(lines, None):
        number, line = entry
        if number < header.line and line.strip(f"{delimiter} "):
            log.info("%s:%d is above the header, and is skipped", name, number)
        if number > header.line and line.count('"') % 2:
            ahead.extend(islice(lines, _LINES_IN_A_CELL - len(ahead)))
            line = _continued(line, ahead, delimiter, is_row)
        cells = split_cells(line, delimiter, len(columns))
        if number <= header.line or not any(cells) or cells == columns:
            continue
        source = f"{name}:{number}"
        if "\n" in line and all(delimiter in part for part in line.split("\n")):
            yield Problem(source, "joined_lines", _JOINED)
        if any(cells[width:]):
            yield bad_row(
                source,
                f"the row has more cells than the {width} that the header names. Put quotes "
                f"around text that contains {delimiter!r}.",
            )
            continue
        if len(cells) < width:
            lack = f"the row has {len(cells)} of the header's {width} cells"
            if len(cells) <= max(places):
                yield bad_row(source, f"{lack}, and none for {columns[max(places)]}. Add it.")
                continue
            yield Problem(source, "short_row", f"{lack}. The missing cells are read as empty.")
        yield source, dict(zip(columns, chain(cells, [""] * width), strict=False))


def split_cells(line: str, delimiter: str, count: int = 0) -> list[str]:
    """Parses one row, expected to have `count` cells. A quote that is not valid CSV is text."""
    try:
        cells = next(csv.reader([line], _dialect(delimiter)))
    except csv.Error:
        cells = _keeping_stray_quotes(line, delimiter)
    if delimiter == "\t" and len(cells) < count:  # stray quotes in two cells may have joined them
        cells = _keeping_stray_quotes(line, delimiter, barred=delimiter)
    return list(map(str.strip, cells))


@functools.cache
def _dialect(delimiter: str) -> Any:
    """Built once, as checking these options costs more than parsing a row."""
    return csv.reader([], delimiter=delimiter, skipinitialspace=True, strict=True).dialect


def _keeping_stray_quotes(line: str, delimiter: str, barred: str = "") -> list[str]:
    """For rows that `csv` cannot read: it rejects `"Hi," she said`, or drops the quotes.

    It also rejects a very long cell, under a limit that can only be raised for the whole process.
    """
    cells = _cell_pattern(delimiter, barred).findall(line + delimiter)
    return [quoted.replace('""', '"') or plain for quoted, plain in cells]


@functools.cache
def _cell_pattern(delimiter: str, barred: str = "") -> re.Pattern[str]:
    """Matches a quoted cell that holds none of `barred` (group 1), or a plain cell (group 2)."""
    mark = re.escape(delimiter)
    return re.compile(rf' *+(?:"((?:[^"{barred}]|"")*+)" *|([^{mark}]*)){mark}')


def _continued(
    line: str, ahead: deque[tuple[int, str]], delimiter: str, is_row: Callable[[str], bool]
) -> str:
    """Joins the lines of a multi-line cell, and removes them from `ahead`.

    `csv` would join any lines up to the next quote, even if they are rows of their own.
    """
    joined = line
    for count, (_, following) in enumerate(ahead, 1):
        if (joined := f"{joined}\n{following}").count('"') % 2 == 0:
            cells = _cell_pattern(delimiter).findall(joined + delimiter)
            swallows = (_FILE_NAME.search(quoted) and "\n" in quoted for quoted, _ in cells)
            if any(swallows) or any("\n" in plain for _, plain in cells):
                return line
            # Only one line of a multi-line row can name the sample's file.
            if sum(map(is_row, joined.split("\n"))) > 1:
                return line
            for _ in range(count):
                ahead.popleft()
            return joined
    return line
