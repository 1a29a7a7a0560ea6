"""The objects of a JSON file: one on each line, in an array, or keyed by their ids."""

import json
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from steadytrain._util.text import numbered_lines, opening, whole_text
from steadytrain.batching.problems import Problem, bad_row
from steadytrain.errors import InputError

Row = tuple[str, dict[str, Any]]
"""The file and line, and the values."""

_DECODER = json.JSONDecoder(strict=False)
_GAP = re.compile(r"[\s,:]*")
_NESTED_START = re.compile(r'\s*\{\s*"(?:[^"\\]|\\.)*"\s*:\s*(\[\s*)?\{')
_EXAMPLE = '{"audio_filepath": "a.wav", "text": "hello"}'


def is_json(path: Path) -> bool:
    return bool(re.match(r"""\s*(\[\s*[{\]]|\{\s*["'}])""", opening(path)))


def json_rows(path: Path) -> Iterator[Row | Problem]:
    first_line = opening(path).lstrip().partition("\n")[0]
    if first_line.startswith("{") and not _opens_a_document(first_line):
        return _lines(path)
    return _document(path)


def _opens_a_document(line: str) -> bool:
    try:
        values = _DECODER.decode(line.rstrip(", ")).values()
    except (ValueError, RecursionError):
        # It either opens a multi-line document, or is a broken first row of JSON lines.
        return line.rstrip().endswith(("{", "[")) or bool(_NESTED_START.match(line))
    return bool(values) and all(isinstance(value, dict | list) for value in values)


def _lines(path: Path) -> Iterator[Row | Problem]:
    name = str(path)
    for number, line in numbered_lines(path):
        try:
            row = _DECODER.decode(line.strip().removesuffix(","))
        except (ValueError, RecursionError) as error:
            row = error
        if type(row) is dict:
            yield f"{name}:{number}", row
        else:
            reason = getattr(row, "msg", "it is not one object")
            message = f"the line is not JSON ({reason}). Each line should look like {_EXAMPLE}"
            yield bad_row(f"{name}:{number}", message)


def _document(path: Path) -> Iterator[Row | Problem]:
    text = whole_text(path)
    line, counted = 1, 0
    try:
        for position, key, value in _top_level(text):
            line, counted = line + text.count("\n", counted, position), position
            if isinstance(value, dict):
                yield f"{path}:{line}", value if key is None else {"id": key} | value
            else:
                yield bad_row(f"{path}:{line}", f"each entry should be an object, like {_EXAMPLE}")
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}:{error.lineno}: this is not JSON ({error.msg}). Fix the syntax near "
            f"column {error.colno}."
        ) from None
    except (ValueError, RecursionError):
        raise InputError(f"{path}:{line}: this JSON is nested too deeply or too large.") from None


def _top_level(text: str) -> Iterator[tuple[int, str | None, Any]]:
    """Each entry's position, key and value. `json` decodes them; this only steps between them.

    `json.loads` gives no line numbers, builds every row at once, keeps only the last of a repeated
    id, and rejects trailing commas and concatenated files.
    """
    position = _skip(text, 0)
    while position < len(text):
        if text[position] == "[" or _NESTED_START.match(text, position):
            position = yield from _entries(text, position)
        else:  # objects that are spread over several lines
            value, end = _DECODER.raw_decode(text, position)
            yield position, None, value
            position = _skip(text, end)


def _entries(text: str, position: int) -> Generator[tuple[int, str | None, Any], None, int]:
    """Yields the entries of the array or object at `position`, and returns where it ends."""
    is_keyed, position = text[position] == "{", _skip(text, position + 1)
    while not text.startswith("}" if is_keyed else "]", position):
        key, start = None, position
        if is_keyed:
            key, position = _DECODER.raw_decode(text, position)
            position = _skip(text, position)
        if is_keyed and text.startswith("[", position):  # as in {"data": [...]}
            position = yield from _entries(text, position)
        else:
            value, position = _DECODER.raw_decode(text, position)
            position = _skip(text, position)
            yield start, key, value
    return _skip(text, position + 1)


def _skip(text: str, position: int) -> int:
    return _GAP.match(text, position).end()  # type: ignore[union-attr]
