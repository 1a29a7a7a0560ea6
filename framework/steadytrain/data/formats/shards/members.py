"""An audio or image file inside a shard: where it is, and reading it."""

import functools
import io
import os
import re
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from steadytrain.batching.config import DataConfig
from steadytrain.errors import InputError, MachineError, MissingExtraError, import_extra

MAX_MEMBER_BYTES, MAX_TEXT_BYTES = 2**30, 1_000_000
STRETCH_BYTES = 2**21
"""Samples this near to each other in a shard are shuffled as one block."""
_READ_WHOLE_BYTES = 2**22  # a larger file may be a recording of which only a segment is wanted
LIST_OF_TEXTS = re.compile("caption|prompt|sentences|^texts?$|^tags$", re.IGNORECASE)
"""The names of the only lists that are read. Others, such as of timed words, can be large."""


class Media(NamedTuple):
    """What a corpus's samples are."""

    name: str
    suffixes: tuple[str, ...]
    header: Callable[[IO[bytes], str], Any]
    """From an open file and its name to JSON values. It raises `InputError` for a bad file."""


class Member(NamedTuple):
    shard: str
    version: int
    """Of the shard, when it was indexed."""
    start: int
    """The offset in the shard or, with `groups`, the row in those."""
    size: int
    """With `groups`, of their whole column."""
    row: int = -1
    """In a Parquet file."""
    column: int = 0
    first_group: int = 0
    groups: int = 0
    """The row groups that have to be read for it. None do if it is stored uncompressed."""
    file: str = ""

    @property
    def name(self) -> str:
        return sample_name(self.shard, self.file, self.row)

    @property
    def id(self) -> str:
        return self.file or f"{os.path.basename(self.shard)}#{self.row}"  # noqa: PTH119

    @property
    def path(self) -> str:
        """As if the shard were a folder. With distinct file names, only those identify samples."""
        return f"{self.shard}/{self.file or f'row {self.row}'}"

    @property
    def block(self) -> int:
        """See `Blocks.ids`."""
        number = self.first_group if self.groups else self.start // STRETCH_BYTES
        positive = (zlib.crc32(os.fsencode(self.shard)) + number) % (2**31 - 1) + 1
        return -positive if self.groups else positive

    def packed(self) -> str:
        """All but the shard, for `unpacked`."""
        return " ".join(map(str, self[1:]))

    @staticmethod
    @functools.lru_cache(maxsize=2048)  # a batch asks for each of its members several times
    def unpacked(shard: str, text: str) -> "Member":
        *numbers, file = text.split(" ", len(Member._fields) - 2)
        return Member._make([shard, *map(int, numbers), file])


class Stored(NamedTuple):
    """A table's value for a file that is in a shard."""

    member: Member
    header: Any
    """What `Media.header` gave, or its error message."""


def sample_name(shard: str, file: str, row: int = -1) -> str:
    place = file if row < 0 else f"row {row}, {file}" if file else f"row {row}"
    return f"{shard} ({place})"


def shard_version(status: os.stat_result) -> int:
    return zlib.crc32(f"{status.st_size} {status.st_mtime_ns}".encode())


@contextmanager
def open_member(member: Member) -> Iterator[IO[bytes]]:
    if member.groups:
        key = member.shard, member.version, member.column, member.first_group
        values = ROW_GROUPS.get(key, member.size, lambda: _read_groups(member))
        yield io.BytesIO(values[member.start].as_py())
    else:
        with _open_shard(member) as shard:
            yield part_of(shard, member.start, member.size)


def _read_groups(member: Member) -> Any:
    with _open_shard(member):  # only to check that it is unchanged
        groups = range(member.first_group, member.first_group + member.groups)
        return read_column(member.shard, member.column, groups)


def _open_shard(member: Member) -> IO[bytes]:
    # Not an InputError, which would only skip this sample: the others' offsets are wrong too.
    try:
        shard = open(member.shard, "rb", buffering=0)  # noqa: PTH123, SIM115
    except OSError as error:
        raise MachineError(
            f"Cannot read {member.shard} any more ({error.strerror}). Restore it, and run the "
            "command again."
        ) from None
    if shard_version(os.fstat(shard.fileno())) != member.version:
        shard.close()
        raise MachineError(
            f"{member.shard} has changed since it was indexed. Run the command again, which "
            "indexes it anew."
        )
    return shard


def part_of(file: IO[bytes], start: int, size: int) -> IO[bytes]:
    if size > _READ_WHOLE_BYTES:
        return io.BufferedReader(_Part(file, start, size), 2**16)
    file.seek(start)
    return io.BytesIO(file.read(size))


class _Part(io.RawIOBase):
    def __init__(self, file: Any, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max((0, self._position, self._size)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(self._size - self._position, 0)])
        self._position += count
        return count


class Sample(NamedTuple):
    """It is stored as JSON."""

    source: str
    files: dict[str, Any]
    """By column: what `described` gives, or the path of a file that is not in the shard."""
    values: dict[str, Any]
    """The other columns."""
    fault: str = ""


def described(member: Member, content: IO[bytes], media: Media) -> list[Any]:
    """The member's fields after its shard, then its header or what is wrong with it."""
    try:
        return [*member[1:], media.header(content, member.name)]
    except MissingExtraError:  # the result would outlast its installation
        raise
    except InputError as error:
        return [*member[1:], str(error)]


@contextmanager
def open_parquet(path: str) -> Iterator[Any]:
    arrow = import_extra("pyarrow", "parquet", f"Reading {path}")
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {path}")
    try:
        # An open file, as pyarrow would take some names for URLs.
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            yield parquet.ParquetFile(file, pre_buffer=False)
    except MemoryError:
        raise
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot read {path} as Parquet ({reason.rstrip('.')}). If it is truncated or damaged, "
            "download it again."
        ) from None


def flattened(table: Any) -> Any:
    """With a column for each field of a struct, named as in `audio.bytes`."""
    while any(
        str(field.type).startswith("struct") and field.type.num_fields for field in table.schema
    ):
        table = table.flatten()
    return table


def read_column(path: str, column: int, groups: range) -> Any:
    with open_parquet(path) as file:
        name = file.schema.column(column).path
        return flattened(file.read_row_groups(groups, [name], use_threads=False)).column(0)


class RowGroupBuffer:
    """It holds `megabytes` at most, unless one entry is larger."""

    def __init__(self, megabytes: float) -> None:
        self.megabytes, self._lock = megabytes, threading.Lock()
        self._kept = OrderedDict[Hashable, tuple[Any, int]]()
        self._bytes = 0

    def get(self, key: Hashable, size: int, read: Callable[[], Any]) -> Any:
        """What `read` gives, which takes up `size` bytes."""
        with self._lock:
            if key not in self._kept:
                while self._kept and self._bytes + size > self.megabytes * 1e6:
                    self._bytes -= self._kept.popitem(last=False)[1][1]
                self._kept[key] = read(), size
                self._bytes += size
            self._kept.move_to_end(key)
            return self._kept[key][0]

    def clear(self) -> None:
        with self._lock:
            self._kept.clear()
            self._bytes = 0


ROW_GROUPS = RowGroupBuffer(DataConfig.model_fields["shuffle_mb"].default)
"""One for the process, so that its limit holds however many corpora are open."""
