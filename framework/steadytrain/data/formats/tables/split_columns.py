"""Tables that hold several splits. A value that is not understood never means train."""

import functools
import logging
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from steadytrain.batching.dataset import SplitName
from steadytrain.batching.problems import Problem, Problems
from steadytrain.data.formats.split_names import (
    EVAL,
    UNKNOWN,
    are_splits_of_one_corpus,
    hints_at_split,
    split_kind,
    splits_named_in,
)
from steadytrain.data.formats.tables.columns import ignoring, plain_name, words_in

log = logging.getLogger(__name__)

_SPLIT_NAME = re.compile(
    r"(data|dataset|train(val|valid|dev)?test|trainval)?(splits?|partition)(name|type|set)?"
)
_LIKELY_NAME = re.compile(
    r"(data)?(sub)?set(name|type)?|usage|phase|stage|fold|mode|.*(split|partition).*"
)
_FLAG_NAME = re.compile(
    r"(is|in|for)?(train|training|test|eval|holdout|heldout)|is(val|valid|validation)"
)
_FLAG_VALUE = re.compile(r"[01](\.0)?|true|false|yes|no|[tfynx]", re.IGNORECASE)
_ONE_TERM = re.compile(r"[\w-]+( (set|split|data))?", re.IGNORECASE)
_MOST_SPLITS = 20

Evidence = Literal["name", "flag", "values", "likely name", "folders"]
"""Why a column is thought to hold the split, strongest evidence first."""


class SplitColumn(NamedTuple):
    name: str
    evidence: Evidence


class Mark(NamedTuple):
    """The split value of one row."""

    column: SplitColumn
    value: str
    kind: str


def find_split_column(columns: Mapping[str, list[Any]]) -> SplitColumn | None:
    """`columns` are those that have no other role, each with its first values."""
    found = [
        SplitColumn(name, evidence)
        for name, values in columns.items()
        if (evidence := _evidence(name, set(map(_as_text, values)) - {""}))
    ]
    return min(found, key=_rank, default=None)


def _rank(column: SplitColumn) -> tuple[int, bool]:
    """Where the evidence is equal, `split` comes before `subset`."""
    has_usual_name = _SPLIT_NAME.fullmatch(plain_name(column.name))
    return get_args(Evidence).index(column.evidence), not has_usual_name


def _evidence(column: str, values: set[str]) -> Evidence | None:
    name, words = plain_name(column), words_in(column)
    if _SPLIT_NAME.fullmatch(name):
        return "name"
    telling = {value: kind for value in values if (kind := split_kind(value)) != UNKNOWN}
    known, is_hinted = set(telling.values()), any(map(hints_at_split, values))
    names_a_split = any(split_kind(word) != UNKNOWN or hints_at_split(word) for word in words)
    is_boolean = values and all(map(_FLAG_VALUE.fullmatch, values))
    # A plain `valid` more often marks the rows that passed a check.
    if _FLAG_NAME.fullmatch(name) or (is_boolean and names_a_split and name != "valid"):
        return "flag"
    if _LIKELY_NAME.fullmatch(name) and len(values) <= _MOST_SPLITS:
        is_plain = len(values) > 1 and (is_hinted or "split" in words)
        return "name" if known or is_plain else "likely name"
    is_mostly_known = len(telling) == len(values) or (
        len(values) <= _MOST_SPLITS and (len(known) > 1 or is_hinted)
    )
    are_terms = all(map(_ONE_TERM.fullmatch, telling))
    return "values" if known and is_mostly_known and are_terms else None


def mark_of(row: Mapping[str, Any], column: SplitColumn | None, file: str | None) -> Mark | None:
    """`file` is given for Hugging Face's metadata, where one of its folders may name the split."""
    mark = column and _mark(column, _as_text(row[column.name]))
    is_stated = mark and mark.value and mark.column.evidence in ("name", "flag")
    if file is None or is_stated or (mark and mark.kind != UNKNOWN):
        return mark
    by_folder = _folder_mark(file.replace("\\", "/").removeprefix("./").rpartition("/")[0])
    return mark if mark and by_folder.kind == UNKNOWN else by_folder


class SplitTally:
    """Counts a table's split values, then decides which kinds of row belong to a split."""

    def __init__(self, table: Path) -> None:
        self._table, self._counts = table, Counter[str]()
        self._column: SplitColumn | None = None
        self._split_folders = set[str]()
        self._unknown: dict[str, str] = {}  # each value's first row

    def add(self, source: str, mark: Mark | None) -> str:
        """Counts the row, and returns its kind."""
        kind = mark.kind if mark else UNKNOWN
        self._counts[kind] += 1
        if mark and (self._column is None or kind != UNKNOWN):
            self._column = mark.column
        if mark and kind != UNKNOWN and mark.column.evidence == "folders":
            self._split_folders.add(mark.value)
        if kind == UNKNOWN and len(self._unknown) < _MOST_SPLITS:
            self._unknown.setdefault(mark.value if mark else "", source)
        return kind

    def kinds_for(self, split: SplitName, problems: Problems) -> set[str]:
        column, kinds = self._column, set(self._counts)
        known = kinds - {UNKNOWN}
        if column is None:
            return kinds
        if not self._divides_rows(column, known, split):
            if column.evidence == "name" and split == "train" and known - {"train"}:
                note = (
                    f"Every row of {self._table} is marked {min(known)}, but is used for training."
                )
                problems.notes.append(note)
            elif column.evidence == "likely name" and len(self._unknown) > 1:
                problems.notes.append(
                    f"The column {column.name} of {self._table} names no known split, so every row "
                    f"is used. {ignoring(column.name)} hides this note."
                )
            return kinds
        for value, source in self._unknown.items():
            problems.add_for_sample(self._not_understood(column, value, source))
        kept: set[str] = {split}
        if split != "train" and split not in known:
            kept = known if len(known) == 1 else {EVAL}
        count = sum(self._counts[kind] for kind in kept)
        by = f"the column {column.name}" if column.name else "their folders"
        outcome = f"{self._table}: by {by}, {count} of {self._counts.total()} rows are for {split}."
        if column.evidence == "values" or not count:
            problems.notes.append(outcome)
        else:
            log.info("%s", outcome)
        return kept

    def _divides_rows(self, column: SplitColumn, known: set[str], split: SplitName) -> bool:
        """The vaguer a column's name, the more clearly its values have to name splits."""
        is_hinted = bool(known) and any(map(hints_at_split, self._unknown))
        if column.evidence == "folders":
            return is_hinted or are_splits_of_one_corpus(self._split_folders)
        if len(known) > 1 or is_hinted:
            return True
        if column.evidence == "values" or not self._unknown:
            return False
        if known or column.evidence == "likely name":
            return bool(known)
        if len(self._unknown) > 1:
            return True
        # Every row has the same unknown value. Only the table's name can show that it means train.
        is_vouched_for = split != "train" or splits_named_in(self._table.name) == {"train"}
        return column.evidence == "name" and "" not in self._unknown and not is_vouched_for

    def _not_understood(self, column: SplitColumn, value: str, source: str) -> Problem:
        rows = f"{self._counts[UNKNOWN]:,} of {self._counts.total():,} rows name none"
        if column.evidence == "folders":
            message = f"the folder '{value}' is not a known split ({rows}). Add a split column."
        else:
            message = (
                f"'{value[:60]}' in the column {column.name} is not a known split ({rows}). Write "
                f"train, valid or test, or set {ignoring(column.name)} to use every row."
            )
        return Problem(source, "unknown_split", message, refuses=True)


@functools.lru_cache(maxsize=1000)
def _mark(column: SplitColumn, value: str) -> Mark:
    return Mark(column, value, split_kind(value))


@functools.lru_cache(maxsize=1000)
def _folder_mark(path: str) -> Mark:
    folders = path.split("/")
    telling = (name for name in folders if split_kind(name) != UNKNOWN or hints_at_split(name))
    return _mark(SplitColumn("", "folders"), next(telling, folders[0]))


def _as_text(value: Any) -> str:
    return "" if value is None else str(value).strip()
