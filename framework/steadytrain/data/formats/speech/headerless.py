"""Manifests with no header: LJSpeech, the `|` lists of TTS tools, fairseq, and path with text."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import islice
from pathlib import Path
from typing import Literal

from steadytrain._util.text import numbered_lines
from steadytrain.batching.problems import Problem, bad_row
from steadytrain.data.audio.reading import AUDIO_SUFFIX_PATTERN, AUDIO_SUFFIXES
from steadytrain.data.formats.tables.delimited import split_cells
from steadytrain.data.speech.utterances import Listed
from steadytrain.errors import InputError

log = logging.getLogger(__name__)

FAIRSEQ_SUFFIXES = (".wrd", ".ltr")
_PATH_THEN_DELIMITER = re.compile(rf'{AUDIO_SUFFIX_PATTERN}"? *([\t;,])', re.IGNORECASE)
_QUOTED_ID = re.compile(r'"[^"|]*"\|')
_QUOTED_CELL = re.compile(r'\| *"((?:[^"]|"")*+)" *(?=\||$)')
_ROWS_JUDGED, _LONGEST_NAME = 500, 40
_HEADER = "a first line that names the columns, such as 'audio|text|speaker'"

Columns = Literal["text", "text|spelled", "text|speaker", "speaker|text"]
"""What follows the id. LJSpeech's last column spells the numbers out."""


def read_headerless(path: Path, needs_text: bool = True) -> Iterator[Listed | Problem]:
    for place, (_, line) in enumerate(islice(numbered_lines(path), 20)):
        if "|" in line:
            return read_pipe_list(path)
        if place == 0 and (pair := _PATH_THEN_DELIMITER.search(line)):
            return _pairs(path, pair[1])
        if not needs_text and line.rstrip().lower().endswith(AUDIO_SUFFIXES):
            paths = ((number, line.strip()) for number, line in numbered_lines(path))
            return (Listed(f"{path}:{number}", audio, audio, "") for number, audio in paths)
    if {".json", ".jsonl"} & set(path.suffixes):
        raise InputError(
            f"{path} does not start with a JSON object or an array of objects. Remove any text "
            "above the first one."
        )
    raise InputError(
        f"{path} has no header that names an audio and a text column. Add a line such as "
        "'audio,text', or set data.audio_column and data.text_column to the names that it has."
    )


def fairseq_labels(manifest: Path) -> Path | None:
    stem = manifest.name.removesuffix(".gz").rpartition(".")[0]
    labels = (manifest.with_name(stem + s + end) for s in FAIRSEQ_SUFFIXES for end in ("", ".gz"))
    return next(filter(Path.is_file, labels), None)


def read_fairseq(manifest: Path, labels: Path) -> Iterator[Listed | Problem]:
    rows = list(numbered_lines(manifest))
    root = rows.pop(0)[1].strip() if rows and "\t" not in rows[0][1].strip() else ""
    lines = [line for _, line in numbered_lines(labels, keep_blank=True)]
    if ".ltr" in labels.suffixes:  # letters with spaces between them, and | after each word
        lines = ["".join(line.split()).replace("|", " ") for line in lines]
    filled = [line for line in lines if line.strip()]
    # A blank line is an empty transcript, unless the count is right without it.
    texts = filled if len(filled) == len(rows) else lines
    if len(texts) < len(rows) or any(map(str.strip, texts[len(rows) :])):
        raise InputError(
            f"{manifest} lists {len(rows)} files below its root, but {labels} has {len(lines)} "
            "lines. They must match line by line."
        )
    for (number, line), text in zip(rows, texts, strict=False):
        name = split_cells(line, "\t")[0]
        audio = f"{root}/{name}" if root and not name.startswith("/") else name
        yield Listed(f"{manifest}:{number}", name, audio, text)


def _pairs(path: Path, delimiter: str) -> Iterator[Listed | Problem]:
    for number, line in numbered_lines(path):
        audio, *cells = split_cells(line, delimiter)
        if delimiter == "\t" and len(cells) == 1 and cells[0].isdecimal() and len(cells[0]) > 3:
            raise InputError(
                f"{path}:{number}: this looks like fairseq's count of samples. Put the .wrd or "
                ".ltr file beside it. If the number is the transcript, add a header."
            )
        if cells and not any(cells[1:]) and audio:
            yield Listed(f"{path}:{number}", audio, audio, cells[0])
        elif audio or any(cells):
            message = "with no header, a row should hold a path and a text. Add a header."
            yield bad_row(f"{path}:{number}", message)


def read_pipe_list(path: Path) -> Iterator[Listed | Problem]:
    lines = [(number, line) for number, line in numbered_lines(path) if line.strip(",;|\t ")]
    rows = [line for _, line in lines if "|" in line]
    is_padded, is_quoted = _is_padded(rows), _is_quoted(rows)
    spread = rows[:: len(rows) // _ROWS_JUDGED + 1]
    columns = _columns([_cells(line, is_padded, is_quoted)[1:] for line in spread], path)
    has_begun = False
    for number, line in lines:
        source, (name, *cells) = f"{path}:{number}", _cells(line, is_padded, is_quoted)
        has_begun |= bool(cells)
        if not has_begun:
            log.info("%s is above the first row, and is skipped", source)
        elif len(cells) == 1 and columns != "speaker|text":
            yield Listed(source, name, name, cells[0])
        elif len(cells) != 2 or (columns == "text" and not _are_alike(*cells)):
            yield bad_row(
                source,
                f"the row has {len(cells) + 1} cells, which do not fit ID|{columns.upper()}. Put "
                f"quotes around a text that holds '|', or add {_HEADER}.",
            )
        elif "speaker" in columns:
            text, speaker = cells[:: 1 if columns == "text|speaker" else -1]
            yield Listed(source, name, name, text, speaker)
        else:
            yield Listed(source, name, name, cells[1])


def _cells(line: str, is_padded: bool, is_quoted: bool) -> list[str]:
    """Without empty ones at the end."""
    if is_quoted or _QUOTED_ID.match(line):
        cells = split_cells(line, "|")
    else:
        if (is_padded and '""' in line) or line.startswith('"'):  # a spreadsheet's own quoting
            line = ",".join(next(csv.reader([line[: csv.field_size_limit()]])))
        # Not `csv`: LJSpeech has no quoting, and its transcripts contain unmatched quotes.
        cells = [cell.strip() for cell in line.split("|")]
    if len(cells) == 2 and is_padded:
        cells[1] = cells[1].rstrip(",")
    while len(cells) > 2 and not cells[-1].strip(","):
        cells.pop()
    if len(cells) == 3 and cells[2].endswith(","):
        is_twin = _may_spell_out(*cells[1:])  # it ends as the text does, whatever pads the line
        if is_twin or is_padded:
            cells[2] = cells[2].rstrip(",") + "," * (is_twin and cells[1].endswith(","))
    return cells


def _columns(rows: Sequence[list[str]], path: Path) -> Columns:
    pairs = [row for row in rows if len(row) == 2]
    if 2 * len(pairs) < len(rows):
        return "text"
    if 2 * sum(_are_alike(*pair) for pair in pairs) >= len(pairs):
        return "text|spelled"
    first, second = (_as_name(column) for column in zip(*pairs, strict=True))
    if first == second == 0 and all(_may_spell_out(*pair) for pair in pairs):
        return "text|spelled"
    if first == second:
        raise InputError(
            f"{path} has three columns, and either of the last two could be the transcript. "
            f"Add {_HEADER}."
        )
    return "speaker|text" if first > second else "text|speaker"


def _as_name(column: Sequence[str]) -> int:
    """How much the values look like speakers' names and not like transcripts, from 0 to 3."""
    if all(map(str.isdecimal, column)):
        return 3
    if any(len(value) > _LONGEST_NAME for value in column):
        return 0
    is_one_word = all(re.fullmatch(r"[!-~]*\w", value) for value in column)
    distinct = len(set(column))
    if len(column) > 1 and distinct == 1:
        return 2
    if is_one_word:
        return 1
    is_proper = all(value.istitle() or not value.isascii() for value in column)
    return int(is_proper and 2 * distinct <= len(column))


def _are_alike(first: str, second: str) -> bool:
    return first == second or SequenceMatcher(None, first.lower(), second.lower()).ratio() > 0.6


def _may_spell_out(first: str, second: str) -> bool:
    return any(map(str.isdigit, first)) or _are_alike(first, second.rstrip(","))


def _is_quoted(lines: list[str]) -> bool:
    """Whether a CSV writer saved them. In LJSpeech, a whole text may be a quotation."""
    quoted = [_QUOTED_CELL.findall(line) for line in lines if line.find('"') > 0]
    has_escapes = any('"' in cell or "|" in cell for cells in quoted for cell in cells)
    return all(quoted) and (has_escapes or len(quoted) == len(lines))


def _is_padded(lines: list[str]) -> bool:
    """Whether a spreadsheet added the trailing commas, to pad each line to the longest."""
    if any(line.endswith(",,") for line in lines):
        return True
    padded = [line.endswith(",") for line in lines]
    is_even = len({line.count(",") for line in lines}) == 1
    return len(lines) > 1 and (all(padded) or (is_even and any(padded)))
