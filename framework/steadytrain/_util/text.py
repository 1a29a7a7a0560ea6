"""Text files as people save them, gzipped or not."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from steadytrain._util.paths import local_path
from steadytrain.errors import InputError

MAX_LINE_CHARACTERS, MAX_EXPANSION = 1_000_000, 500
MAX_BYTES, MAX_WHOLE_BYTES = 8 * 2**30, 2**30  # the second is for one piece, as a JSON array
_UNDECODED = re.compile("[\udc80-\udcff]")
# Common encodings only: chardet mistakes short Western files for some of the rarer ones.
_ENCODINGS = ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", "big5hkscs"]
_ENCODINGS += [f"cp{page}" for page in (866, 874, 932, 949, *range(1250, 1259))]
_ENCODINGS += ["iso8859-2", "iso8859-5", "iso8859-7", "koi8-r", "koi8-u", "mac-roman"]
_ENCODINGS += ["euc-jp", "iso2022-jp"]
_LINES_SAMPLED, _LEAST_CONFIDENCE, _MOST_DOUBT = 1000, 0.005, 0.05
_FIX = "Save it as UTF-8 or, if a corpus has one encoding, set data.encoding."


@dataclass
class Decoding:
    """How a corpus's text files are decoded. `encoding` is for those that are not UTF-8."""

    encoding: str | None = None
    chosen: dict[Path, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    opened: dict[str, os.stat_result] = field(default_factory=dict)


_decoding: ContextVar[Decoding | None] = ContextVar("decoding", default=None)


@contextmanager
def decoding_as(encoding: str | None) -> Iterator[Decoding]:
    token = _decoding.set(decoding := Decoding(encoding))
    try:
        yield decoding
    finally:
        _decoding.reset(token)


def numbered_lines(path: Path | str, keep_blank: bool = False) -> Iterator[tuple[int, str]]:
    """Yields each line with its number, without its line ending. The encoding is detected."""
    for number, line in _decoded(local_path(path), MAX_BYTES):
        if len(line) > MAX_LINE_CHARACTERS:
            limit = f"over {MAX_LINE_CHARACTERS:,} characters long"
            raise InputError(f"{path}:{number}: the line is {limit}. Put one sample on each line.")
        if keep_blank or (line and not line.isspace()):
            yield number, line.rstrip("\n")


def whole_text(path: Path) -> str:
    return "".join(line for _, line in _decoded(path, MAX_WHOLE_BYTES))


def opening(path: Path) -> str:
    """The ASCII characters of the first 64 kB, which show the format in any encoding."""
    with _unpacked(path) as file:
        start = file.read(2**16)
    if re.match(rb"PK\x03\x04|\xd0\xcf\x11\xe0|PAR1|RIFF|fLaC|OggS", start):
        raise InputError(f"{path} is a spreadsheet, an archive or audio. Give a table as CSV.")
    return re.sub(r"\r\n?", "\n", start.replace(b"\0", b"").decode("ascii", "ignore"))


def decode_together(paths: Iterable[Path], limit: int = MAX_BYTES) -> Decoding:
    """Chooses one encoding for those that are not UTF-8. A short file alone says too little."""
    decoding = _decoding.get() or Decoding()
    found = {p: _not_utf8(p, limit, decoding) for p in paths if p not in decoding.chosen}
    encoding = "utf-8"
    if sample := list(islice(chain(*found.values()), _LINES_SAMPLED)):
        place, data = sample[0][0], b"".join(line for _, line in sample)
        if "utf" not in (encoding := decoding.encoding or _detected(data, place)):
            words = " ".join(data.decode(encoding, "replace").split())[:80]
            decoding.notes.append(f"{place.rpartition(':')[0]} is read as {encoding}: {words}")
    decoding.chosen |= {path: encoding if lines else "utf-8" for path, lines in found.items()}
    return decoding


def _not_utf8(path: Path, limit: int, decoding: Decoding) -> list[tuple[str, bytes]]:
    lines, in_utf8 = list[tuple[str, bytes]](), 0
    for number, line in _lines(path, limit, "utf-8", ""):
        is_other = "\0" in line or "\x1b$" in line  # UTF-16 and ISO-2022 can be all ASCII bytes
        if not is_other and (line.isascii() or not _UNDECODED.search(line)):
            in_utf8 = in_utf8 if line.isascii() else number
        elif len(lines) < _LINES_SAMPLED:
            line = line[:1000] + "\n" * ("\0" not in line)
            lines.append((f"{path}:{number}", line.encode(errors="surrogateescape")))
    if lines and in_utf8 and not (decoding.encoding or b"\0" in lines[0][1]):
        raise InputError(f"{path}:{in_utf8}: this line is UTF-8, and others are not. {_FIX}")
    return lines


def _detected(data: bytes, place: str) -> str:
    """chardet's answer, unless it is about as sure of one that gives another text."""
    import chardet  # slow to import

    found = chardet.detect_all(data, True, include_encodings=_ENCODINGS, prefer_superset=True)
    scores = {each["encoding"].lower(): each["confidence"] for each in found if each["encoding"]}
    # Of equals, Windows-1252 comes first: it is what most spreadsheets write.
    names = sorted(scores, key=lambda name: (-scores[name], name != "windows-1252"))
    if not names or scores[best := names[0]] <= _LEAST_CONFIDENCE:
        raise InputError(f"{place}: this is not text in a common encoding. {_FIX}")
    if (text := data.decode(best, "replace")) == data.decode("cp1252", "replace"):
        return "cp1252"
    rival = next((name for name in names if data.decode(name, "replace") != text), "")
    doubt = (scores.get(rival, 0) / scores[best]) ** (sum(byte > 127 for byte in data) or 1)
    if doubt > _MOST_DOUBT and "utf" not in best:
        raise InputError(f"{place}: this could be {best} or {rival}. {_FIX}")
    return best


def _decoded(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    decoding = decode_together([path], limit)
    decoding.opened.setdefault(str(path.absolute()), path.stat())
    for number, line in _lines(path, limit, encoding := decoding.chosen[path]):
        if not line.isascii() and _UNDECODED.search(line):
            raise InputError(f"{path}:{number}: this is not {encoding} text. {_FIX}")
        yield number, line.replace("\ufeff", "")  # joining files leaves some in the middle


def _lines(path: Path, limit: int, encoding: str, newline: Any = None) -> Iterator[tuple[int, str]]:
    with _unpacked(path) as file:
        size = stored = path.stat().st_size
        if isinstance(file, gzip.GzipFile):
            size = file.seek(min(limit, most := max(2**24, MAX_EXPANSION * stored)) + 1)
            if size > most:
                raise InputError(f"{path} unpacks to over {MAX_EXPANSION} times its size.")
            file.rewind()
        if size > limit:
            raise InputError(f"{path} is over {limit >> 30} GiB. Split it, and list the parts.")
        text = io.TextIOWrapper(file, encoding, "surrogateescape", newline)
        yield from enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1)


@contextmanager
def _unpacked(path: Path) -> Iterator[Any]:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file. Save its content to one.")
        with path.open("rb") as raw:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError):
        raise InputError(f"{path} is damaged or truncated. Restore it.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
