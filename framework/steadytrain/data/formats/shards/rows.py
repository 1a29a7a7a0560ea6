"""Shards as the rows of a table, so that columns, times and splits work as in any manifest."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from steadytrain.batching.config import DataConfig
from steadytrain.batching.problems import Problem, bad_row
from steadytrain.data.formats.shards.finding import Shards, is_parquet
from steadytrain.data.formats.shards.members import ROW_GROUPS, Media, Member, Sample, Stored
from steadytrain.data.formats.shards.scans import Scans
from steadytrain.data.formats.tables.columns import Role, ignoring, plain_name
from steadytrain.data.formats.tables.json_rows import Row
from steadytrain.errors import InputError, abridge


def scan_all(listings: Sequence[object], media: Media, config: DataConfig) -> None:
    """Those of `listings` that are shards, together, so that all cores are used."""
    shards = [file for found in listings if isinstance(found, Shards) for file in found.files]
    Scans(media, config.encoding).prepare(shards)


def limit_buffer(config: DataConfig) -> None:
    ROW_GROUPS.megabytes = config.shuffle_mb


def stored(shard: str, described: list[Any]) -> Stored:
    return Stored(Member(shard, *described[:-1]), described[-1])


class ShardRows:
    """A row's file is a `Stored`, or a path. `text` is the role of its transcript or label."""

    def __init__(self, media: Media, file: Role, text: Role, config: DataConfig) -> None:
        self._media, self._file, self._text = media, file, text
        self._scans = Scans(media, config.encoding)
        self._ignored = set(map(plain_name, config.ignore_columns))
        self._plan = functools.lru_cache(maxsize=1000)(self._make_plan)

    def of(self, shards: Shards) -> Iterator[Row | Problem]:
        for shard in shards.files:
            path, is_tar = str(shard.absolute()), not is_parquet(shard)
            for sample in self._scans.samples(shard):
                if sample.fault:
                    yield bad_row(sample.source, sample.fault)
                elif sample.files:
                    yield self._row(path, sample, is_tar)
                elif is_tar:
                    message = f"it belongs to no {self._media.name} file, and is skipped."
                    yield Problem(sample.source, "stray_file", message)
                else:
                    yield sample.source, sample.values

    def _row(self, shard: str, sample: Sample, is_tar: bool) -> Row | Problem:
        try:
            column, kept, has_text = self._plan(tuple(sample.files), tuple(sample.values), is_tar)
        except InputError as error:
            raise InputError(f"{sample.source}: {error}") from None
        if is_tar and self._text.required and not has_text:
            others = f", or set {self._text.key} to one of: {abridge(kept, 20)}" if kept else ""
            fix = "Add a .txt member of the same name, or a .json one with a text field"
            return bad_row(sample.source, f"it has no transcript. {fix}{others}.")
        row = {name: sample.values[name] for name in kept}
        if column is not None:
            file = sample.files[column]
            name = self._file.chosen[0] if self._file.chosen else self._media.name
            row[name] = file if isinstance(file, str) else stored(shard, file)
        return sample.source, row

    def _make_plan(
        self, files: tuple[str, ...], values: tuple[str, ...], is_tar: bool
    ) -> tuple[str | None, list[str], bool]:
        """The column of the file, the other columns to keep, and whether one is the text."""
        column, kept = self._file_column(files, values), list(values)
        if column is not None:  # a path beside the file only says where it once was
            kept = [name for name in kept if not self._file.among([name])]
        texts = [name for name in kept if self._text.among([name])]
        if is_tar and not self._text.chosen and (own := {"txt", "cls"}.intersection(texts)):
            kept = [name for name in kept if name in own or name not in texts]  # before the JSON's
        return column, kept, bool(texts)

    def _file_column(self, files: tuple[str, ...], values: tuple[str, ...]) -> str | None:
        usable = [name for name in files if plain_name(name) not in self._ignored]
        if not usable or (self._file.chosen and self._file.among(values)):
            return None
        if len(found := self._file.among(usable) or usable) == 1:
            return found[0]
        fix = f"Set {self._file.key} to one" if self._file.key else f"Set {ignoring(*found[1:])}"
        raise InputError(f"the {self._media.name} could be any of: {', '.join(found)}. {fix}.")
