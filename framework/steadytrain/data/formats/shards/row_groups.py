"""Open Parquet files, and keep the row groups that were read last."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from steadytrain.batching.config import DataConfig
from steadytrain.errors import InputError, import_extra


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
