"""List the rows of a Parquet file, with their audio or images as `datasets` embeds them."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

from steadytrain.data.formats.shards.members import (
    LIST_OF_TEXTS,
    MAX_MEMBER_BYTES,
    MAX_TEXT_BYTES,
    STRETCH_BYTES,
    Media,
    Member,
    Sample,
    described,
    flattened,
    open_parquet,
    sample_name,
    shard_version,
)
from steadytrain.errors import InputError, import_extra

MAX_ROW_GROUP_BYTES, MAX_ROWS = 2**31, 100_000_000
_FOOTERS_IN_A_BLOCK = 8  # the footer is read with each block, so a block must be larger
_PAGE_HEADER_BYTES = 2**17
_ROWS_WITH_FILES, _ROWS_WITHOUT = 32, 1024  # decoded at once


def scan_parquet(path: str, media: Media) -> Iterator[Sample]:
    with open_parquet(path) as file, Path(path).open("rb") as raw:
        yield from _Scan(path, file, raw, media).samples()


class _Scan:
    def __init__(self, path: str, file: Any, raw: IO[bytes], media: Media) -> None:
        self._path, self._file, self._raw, self._media = path, file, raw, media
        self._version, self._row = shard_version(os.fstat(raw.fileno())), 0
        leaves = [file.schema.column(number) for number in range(len(file.schema))]
        self._leaves = {leaf.path: n for n, leaf in enumerate(leaves) if _is_plain(leaf)}
        self._binary = [path for path, n in self._leaves.items() if _is_binary(leaves[n])]
        for number, leaf in enumerate(leaves):
            column, *inner = leaf.path.split(".")
            is_of_texts = leaf.logical_type.type == "STRING" and leaf.max_repetition_level == 1
            if is_of_texts and len(inner) == 2 and LIST_OF_TEXTS.search(column):
                self._leaves[column] = number
        self._class_names = _class_names(file.schema_arrow.metadata or {})
        arrays = [leaf.path for leaf in leaves if ".array." in leaf.path]
        if arrays and not self._binary:
            column, feature = arrays[0].partition(".")[0], media.name.title()
            raise InputError(
                f"{path} holds its {media.name} as lists of numbers. Write it again with datasets, "
                f"after .cast_column('{column}', {feature}())."
            )
        if file.metadata.num_rows > MAX_ROWS:
            raise InputError(f"{path} has over {MAX_ROWS:,} rows. Split it into several files.")

    def samples(self) -> Iterator[Sample]:
        for groups in list(self._blocks()):  # so that every size is checked first
            if self._binary:
                yield from self._with_files(groups)
            else:
                yield from (self._sample(values, "") for values in self._rows(groups))

    def _blocks(self) -> Iterator[range]:
        """Row groups, of which small ones are joined."""
        metadata, first, size = self._file.metadata, 0, 0
        least = max(STRETCH_BYTES, _FOOTERS_IN_A_BLOCK * metadata.serialized_size)
        for number in range(metadata.num_row_groups):
            chunks = map(metadata.row_group(number).column, self._leaves.values())
            self._check_size(stated := sum(chunk.total_uncompressed_size for chunk in chunks))
            if (size := size + stated) >= least or number == metadata.num_row_groups - 1:
                yield range(first, number + 1)
                first, size = number + 1, 0

    def _check_size(self, size: int) -> None:
        if size > MAX_ROW_GROUP_BYTES:
            raise InputError(
                f"{self._path} has a row group of over {MAX_ROW_GROUP_BYTES // 2**30} GiB. Write "
                "it again with smaller ones, as with to_parquet(batch_size=100)."
            )

    def _rows(self, groups: range) -> Iterator[dict[str, Any]]:
        tables = import_extra("pyarrow", "parquet", self._path).Table
        count = _ROWS_WITH_FILES if self._binary else _ROWS_WITHOUT
        for batch in self._file.iter_batches(count, groups, list(self._leaves), use_threads=False):
            yield from flattened(tables.from_batches([batch])).to_pylist()

    def _with_files(self, groups: range) -> list[Sample]:
        offsets = {leaf: self._offsets(groups, self._leaves[leaf]) for leaf in self._binary}
        samples, totals, buffered = [], dict.fromkeys(self._binary, 0), []
        for place, values in enumerate(self._rows(groups)):
            files, row, fault, name = dict[str, Any](), self._row, "", ""
            for leaf in self._binary:
                column, content = leaf.removesuffix(".bytes"), values.pop(leaf)
                file = str(values.pop(f"{column}.path", None) or "")
                name, totals[leaf] = name or file, totals[leaf] + len(content or b"")
                self._check_size(totals[leaf])  # repeated values are stored, and stated, once
                if content is None:
                    files[column] = file
                    continue
                if len(content) > MAX_MEMBER_BYTES:
                    fault = f"its {column} has over {MAX_MEMBER_BYTES:,} bytes. Split the sample."
                start = offsets[leaf].find(content)
                member = Member(self._path, self._version, start, len(content), row, file=file)
                files[column] = described(member, io.BytesIO(content), self._media)
                if start < 0:
                    buffered.append((files[column], member._replace(start=place), leaf))
            sample = self._sample(values, name)
            samples.append(sample._replace(files=files, fault=fault or sample.fault))
        for fields, member, leaf in buffered:  # only now is their size known
            member = member._replace(size=totals[leaf], column=self._leaves[leaf])
            fields[:-1] = member._replace(first_group=groups[0], groups=len(groups))[1:]
        return samples

    def _offsets(self, groups: range, column: int) -> "_Offsets":
        chunks = [self._file.metadata.row_group(number).column(column) for number in groups]
        is_plain = all(
            chunk.compression == "UNCOMPRESSED" and set(chunk.encodings) <= {"PLAIN", "RLE"}
            for chunk in chunks
        )
        spans = [(c.data_page_offset, c.data_page_offset + c.total_compressed_size) for c in chunks]
        return _Offsets(self._raw, spans if is_plain else [])

    def _sample(self, leaves: dict[str, Any], file: str) -> Sample:
        source, self._row = sample_name(self._path, file, self._row), self._row + 1
        values = dict[str, Any]()
        for name, value in leaves.items():
            if isinstance(value, str) and len(value) > MAX_TEXT_BYTES:
                fault = f"its {name} has over {MAX_TEXT_BYTES:,} characters. Shorten it."
                return Sample(source, {}, {}, fault)
            if name in self._class_names:
                value = self._class_names[name].get(value)
            # The hub converts a WebDataset's .json members to a struct. pandas leaves NaN in gaps.
            values[name.removeprefix("json.")] = _for_json(value) if value == value else None
        return Sample(source, {}, values)


class _Offsets:
    """Finds a column's values in the file, in order. Those need no buffer to be read."""

    def __init__(self, file: IO[bytes], spans: list[tuple[int, int]]) -> None:
        self._file, self._spans = file, spans[::-1]

    def find(self, content: bytes) -> int:
        """Or -1. Parquet's plain encoding puts each value's length before it."""
        stored = len(content).to_bytes(4, "little") + content
        while self._spans:
            start, end = self._spans.pop()
            for gap in (0, _PAGE_HEADER_BYTES):
                self._file.seek(start)
                nearby = self._file.read(max(min(len(stored) + gap, end - start), 0))
                if (place := 0 if nearby == stored else nearby.find(stored)) >= 0:
                    self._spans.append((start + place + len(stored), end))
                    return start + place + 4
        return -1


def _for_json(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float | list):
        return value
    if isinstance(value, timedelta):
        return value.total_seconds()
    return float(value) if isinstance(value, Decimal) else str(value)


def _is_plain(leaf: Any) -> bool:
    """A number, text or file, and not part of a list."""
    is_simple = leaf.logical_type.type in ("NONE", "STRING", "INT", "UNKNOWN")
    has_other_bytes = leaf.physical_type in ("INT96", "FIXED_LEN_BYTE_ARRAY")
    may_be_time = leaf.logical_type.type in ("DECIMAL", "TIME")
    return (may_be_time or (is_simple and not has_other_bytes)) and not leaf.max_repetition_level


def _is_binary(leaf: Any) -> bool:
    return leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """By column, for those that `datasets` stores as numbers."""
    with suppress(LookupError, ValueError, TypeError, AttributeError):  # it is not from `datasets`
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {
            column: dict(enumerate(map(str, feature["names"])))
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}
