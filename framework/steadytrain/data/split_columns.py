"""Tables that hold several splits. A value that is not understood never means train."""

import functools
import logging
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from steadytrain.data.columns import ignoring, plain_name, words_in
from steadytrain.data.dataset import SplitName, split_named, splits_named_in
from steadytrain.data.problems import Problem, Problems

log = logging.getLogger(__name__)

_SPLIT_NAME = re.compile(
    r"(data|dataset|train(val|valid|dev)?test|trainval)?(splits?|partition)(name|type|set)?"
)
_LIKELY_NAME = re.compile(r"(data)?(sub)?set(name|type)?|usage|phase|stage|fold|mode")
_FLAG_NAME = re.compile(
    r"(is|in|for)?(train|training|test|eval|holdout|heldout)|is(val|valid|validation)"
)
_NEGATIONS = {"no", "not", "non", "un", "held", "heldout", "holdout", "exclude", "excluded"}
# Hugging Face validates on it, and Kaldi tests on it, so it stands for whichever a table lacks.
_EITHER = "eval"
UNKNOWN = "unknown"


class SplitColumn(NamedTuple):
    name: str
    evidence: Literal["name", "likely name", "flag", "values", "folders"]


class Mark(NamedTuple):
    """What a row says of its split."""

    column: SplitColumn
    value: str
    kind: str


def find_split_column(values: Mapping[str, Any]) -> SplitColumn | None:
    """Among the columns that have no other role, given their first row."""
    names = {column: plain_name(column) for column in values}
    likely = [c for c, name in names.items() if _LIKELY_NAME.fullmatch(name)]
    telling = [c for c, v in values.items() if isinstance(v, str) and split_kind(v) != UNKNOWN]
    candidates = [
        *(SplitColumn(c, "name") for c, name in names.items() if _SPLIT_NAME.fullmatch(name)),
        *(SplitColumn(c, "likely name") for c in likely if c in telling),
        *(SplitColumn(c, "flag") for c, name in names.items() if _FLAG_NAME.fullmatch(name)),
        *(SplitColumn(c, "values") for c in telling if re.fullmatch(r"[\w-]+", values[c])),
        *(SplitColumn(c, "likely name") for c in likely),
    ]
    return next(iter(candidates), None)


def mark_of(row: Mapping[str, Any], column: SplitColumn | None, file: str | None) -> Mark | None:
    """`file` is given for Hugging Face's metadata, where its first folder may name the split."""
    value = row[column.name] if column else None
    mark = column and _mark(column, "" if value is None else str(value).strip())
    is_stated = mark and mark.value and mark.column.evidence in ("name", "flag")
    if file is None or is_stated or (mark and mark.kind != UNKNOWN):
        return mark
    folder, slash, _ = file.replace("\\", "/").removeprefix("./").partition("/")
    by_folder = _mark(SplitColumn("", "folders"), folder if slash else "")
    return mark if mark and by_folder.kind == UNKNOWN else by_folder


class SplitTally:
    """Counts a table's marks, and then says which kinds of row belong to a split."""

    def __init__(self, table: Path) -> None:
        self._table, self._counts = table, Counter[str]()
        self._column: SplitColumn | None = None
        self._unknown: dict[str, str] = {}  # each value's first row

    def add(self, source: str, mark: Mark | None) -> str:
        """The row's kind."""
        kind = mark.kind if mark else UNKNOWN
        self._counts[kind] += 1
        if mark and (self._column is None or kind != UNKNOWN):
            self._column = mark.column
        if kind == UNKNOWN and len(self._unknown) < 20:
            self._unknown.setdefault(mark.value if mark else "", source)
        return kind

    def kinds_for(self, split: SplitName, problems: Problems) -> set[str]:
        column, kinds = self._column, set(self._counts)
        known = kinds - {UNKNOWN}
        if column is None:
            return kinds
        if not self._divides_rows(column, known, split):
            if column.evidence == "name" and split == "train" and known - {"train"}:
                note = f"Every row of {self._table} is marked {min(known)}, and is trained on."
                problems.notes.append(note)
            return kinds
        for value, source in self._unknown.items():
            problems.add_for_sample(self._not_understood(column, value, source))
        kept: set[str] = {split}
        if split != "train" and split not in known:
            kept = known if len(known) == 1 else {_EITHER}
        count = sum(self._counts[kind] for kind in kept)
        log.info("%s: %d of %d rows are for %s", self._table, count, self._counts.total(), split)
        return kept

    def _divides_rows(self, column: SplitColumn, known: set[str], split: SplitName) -> bool:
        """The less a column's name says, the more its values have to."""
        if len(known) > 1:
            return True
        if column.evidence in ("values", "folders") or not self._unknown:
            return False
        if known or column.evidence == "likely name":
            return bool(known)
        if len(self._unknown) > 1:
            return True
        # All rows have one strange value. Only the table's own name can show that it means train.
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


def split_kind(value: str) -> str:
    """Of a name such as train-clean-100: train, valid, test, eval or `UNKNOWN`."""
    words = set(words_in(value))
    kinds = {kind for word in words if (kind := split_named(word))}
    if words & {"eval", "evaluation"} and kinds <= {"train"}:
        kinds.add(_EITHER)
    return kinds.pop() if len(kinds) == 1 and not words & _NEGATIONS else UNKNOWN
