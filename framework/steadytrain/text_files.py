"""Text files as people save them, gzipped or not."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from steadytrain.errors import InputError

MAX_LINE_CHARACTERS = 1_000_000
MAX_BYTES = 8 * 2**30
MAX_WHOLE_BYTES = 2**30
"""For a file that has to be read in one piece, such as a JSON array."""
MAX_EXPANSION = 500
_CHUNK = 2**24
_NOT_TEXT = {b"PK\x03\x04": "a spreadsheet or archive", b"\xd0\xcf\x11\xe0": "a spreadsheet"}
_NOT_TEXT |= {b"PAR1": "Parquet", b"RIFF": "audio", b"fLaC": "audio", b"OggS": "audio"}


def numbered_lines(path: Path, keep_blank: bool = False) -> Iterator[tuple[int, str]]:
    """Without their line ends. UTF-8, UTF-16 and Windows-1252 all read alike."""
    with _opened(path, MAX_BYTES) as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{path}:{number}: the line is over {MAX_LINE_CHARACTERS:,} characters "
                    "long. Put one sample on each line."
                )
            line = line if line.isascii() else _mended(line)
            if keep_blank or (line and not line.isspace()):
                yield number, line.rstrip("\n")


def whole_text(path: Path) -> str:
    with _opened(path, MAX_WHOLE_BYTES) as file:
        text = file.read()
    return text if text.isascii() else "\n".join(map(_mended, text.split("\n")))


def opening(path: Path) -> str:
    """The first 64 kB, to tell the format by."""
    with _opened(path, limit=None) as file:
        return file.read(2**16).replace("\ufeff", "")


@contextmanager
def _opened(path: Path, limit: int | None) -> Iterator[IO[str]]:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file. Save its content to one.")
        with path.open("rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            if limit:
                _check_size(path, file, limit)
            start = file.peek(4)[:4]
            if start in _NOT_TEXT:
                raise InputError(f"{path} is {_NOT_TEXT[start]}. Give a table saved as CSV.")
            yield io.TextIOWrapper(file, _encoding(start), errors="surrogateescape")
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{path} is a gzip file that is damaged or cut short.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not a text file, or is cut short. Save it as UTF-8.") from None


def _check_size(path: Path, file: Any, limit: int) -> None:
    size = stored = path.stat().st_size
    if isinstance(file, gzip.GzipFile):
        size = 0
        while size <= limit and (chunk := file.read(_CHUNK)):
            size += len(chunk)
            if size > max(_CHUNK, MAX_EXPANSION * stored):
                raise InputError(f"{path} unpacks to over {MAX_EXPANSION} times its size.")
        file.rewind()
    if size > limit:
        raise InputError(f"{path} holds over {limit / 2**30:g} GiB. Split it, and list the parts.")


def _encoding(start: bytes) -> str:
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return {0: "utf-16-be", 1: "utf-16-le"}.get(start.find(0), "utf-8")


def _mended(line: str) -> str:
    try:
        line.encode()
    except UnicodeEncodeError:  # it holds bytes that were not UTF-8
        line = line.encode(errors="surrogateescape").decode("cp1252")
    return line.replace("\ufeff", "")  # joining files leaves byte-order marks in the middle
