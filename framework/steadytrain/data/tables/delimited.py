"""CSV and TSV. Python's reader lets one stray quote swallow the rows below it; this does not."""

import functools
import logging
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from steadytrain.batching.problems import Problem, bad_row
from steadytrain.data.tables.columns import Role
from steadytrain.data.tables.json_rows import Row
from steadytrain.text_files import numbered_lines

log = logging.getLogger(__name__)

DELIMITERS = "\t;,|"
_LINES_SEARCHED, _LINES_IN_A_CELL = 200, 20
_FILE_NAME = re.compile(r"\w\.(wav|flac|mp3|opus|ogg|sph|png|jpe?g|webp)\b", re.IGNORECASE)
_JOINED = "a cell in quotes runs on over lines that look like rows. If they are, remove the quote."


class Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]


def find_header(path: Path, roles: Mapping[str, Role]) -> Header | None:
    """The first of the lines that name most roles, the required ones counting first."""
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
            log.info("%s:%d is above the header, and is passed over", name, number)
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
                f"around text that holds {delimiter!r}.",
            )
            continue
        if len(cells) < width:
            lack = f"the row has {len(cells)} of the header's {width} cells"
            if len(cells) <= max(places):
                yield bad_row(source, f"{lack}, and none for {columns[max(places)]}. Add it.")
                continue
            yield Problem(source, "short_row", f"{lack}. The last are taken as empty.")
        yield source, dict(zip(columns, chain(cells, [""] * width), strict=False))


def split_cells(line: str, delimiter: str, count: int = 0) -> list[str]:
    """A cell that is wholly in quotes is unquoted as in CSV. Any other quote is text."""
    if '"' not in line:
        return list(map(str.strip, line.split(delimiter)))
    cells = _cell_pattern(delimiter).findall(line + delimiter)
    if delimiter == "\t" and len(cells) < count:  # stray quotes in two cells have joined them
        cells = _cell_pattern(delimiter, barred=delimiter).findall(line + delimiter)
    return [(quoted.replace('""', '"') or plain).strip() for quoted, plain in cells]


@functools.cache
def _cell_pattern(delimiter: str, barred: str = "") -> re.Pattern[str]:
    """Its groups are a quoted cell's content, and a plain cell."""
    mark = re.escape(delimiter)
    return re.compile(rf' *+(?:"((?:[^"{barred}]|"")*+)" *|([^{mark}]*)){mark}')


def _continued(
    line: str, ahead: deque[tuple[int, str]], delimiter: str, is_row: Callable[[str], bool]
) -> str:
    """If a quoted cell runs on over lines that are no rows themselves, takes those from `ahead`."""
    joined = line
    for count, (_, following) in enumerate(ahead, 1):
        if (joined := f"{joined}\n{following}").count('"') % 2 == 0:
            cells = _cell_pattern(delimiter).findall(joined + delimiter)
            swallows = (_FILE_NAME.search(quoted) and "\n" in quoted for quoted, _ in cells)
            if any(swallows) or any("\n" in plain for _, plain in cells):
                return line
            # The lines of one row name one file between them.
            if sum(map(is_row, joined.split("\n"))) > 1:
                return line
            for _ in range(count):
                ahead.popleft()
            return joined
    return line
