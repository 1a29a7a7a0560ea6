"""Reject time columns that are not understood, or each transcript would get a whole recording."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, permutations
from typing import Any

from steadytrain.data.speech.times import Times, as_number
from steadytrain.data.tables.columns import ignoring, plain_name, words_in
from steadytrain.errors import InputError

Columns = Mapping[str, Sequence[Any]]

_UNIT = "(time|timecode|frame|sample|sec|ms|point|pos|idx|index)s?"
_START = re.compile(
    rf"\b(t?(start|begin|onset)({_UNIT})?|starting|beginning|t?beg|[sb]time)\b"
    rf"|^(from {_UNIT}|({_UNIT}|tc) (in|from)|in {_UNIT}|offset {_UNIT}|{_UNIT} offset)$"
)
_END = re.compile(
    rf"\b(t?(end|stop|finish)({_UNIT})?|ending|etime)\b"
    rf"|^(to {_UNIT}|({_UNIT}|tc) (out|to)|out {_UNIT})$"
)
_LENGTH = re.compile(r"\b(duration|dur|length|len|frames|samples)\b")
_OF_OTHER_THINGS = re.compile(
    r"\b(date|year|month|day|char|token|word|text|page|line|byte|silence|is|has)s?\b"
)
_SPAN = re.compile(r"(time|audio)?(stamp|span|range|interval|segment|offset|bounds)s?|times?")
_TIME_VALUE = re.compile(r"(?!\d{10})\d[\d:;., ]*(ms|s|sec)?")  # ten digits are a date
_MOST_COLUMNS_PAIRED = 30


def refuse_unread_times(source: str, times: Times, columns: Columns, files: Sequence[Any]) -> None:
    """`columns` have no role, and come with their first values. `files` are those rows' audio."""
    if times.start and (times.end or times.duration):
        return
    read = [column.name for column in times if column]
    unread = {name: values for name, values in columns.items() if name not in read}
    names = list(_named_as_times(times, unread))
    if not (names or times.start):
        names = next(_intervals(unread, files), [])
    if names:
        raise InputError(
            f"{source}: cannot tell what times {' and '.join(names[:2])} give. Write them as start "
            "and end in seconds, as start_ms and end_ms, or as start_sample and end_sample. If "
            f"each file holds one utterance, set {ignoring(*names)}."
        )


def _named_as_times(times: Times, unread: Columns) -> Iterator[str]:
    lacking = [_END, _LENGTH] if times.start else [_START] if times.end else [_START, _END]
    for name, values in unread.items():
        words = " ".join(words_in(name))
        first = next((value for value in values if value not in (None, "")), "")
        is_named = not _OF_OTHER_THINGS.search(words) and any(k.search(words) for k in lacking)
        is_time = isinstance(first, dict) or _TIME_VALUE.fullmatch(str(first).strip())
        if (is_named and is_time) or (_SPAN.fullmatch(plain_name(name)) and _is_span(first)):
            yield name


def _intervals(unread: Columns, files: Sequence[Any]) -> Iterator[list[str]]:
    """Pairs of columns, of any name, that cut each recording into successive segments."""
    rows_of = defaultdict(list)
    for row, file in enumerate(files):
        rows_of[str(file)].append(row)
    if not (shared := [rows for rows in rows_of.values() if len(rows) > 1]):
        return
    numbers = {name: [as_number(str(value)) for value in values] for name, values in unread.items()}
    numeric = [name for name, values in numbers.items() if all(value >= 0 for value in values)]
    for start, end in permutations(numeric[:_MOST_COLUMNS_PAIRED], 2):
        spans = list(zip(numbers[start], numbers[end], strict=True))
        if all(begins < ends for begins, ends in spans):
            neighbours = [p for rows in shared for p in pairwise(sorted(spans[r] for r in rows))]
            if 2 * sum(one[1] <= other[0] for one, other in neighbours) > len(neighbours):
                yield [start, end]


def _is_span(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value.keys() & {"start", "begin", "onset", "from"})
    if isinstance(value, str):
        value = re.split(r"\s*(?:-->|-|, )\s*", value.strip("[]() "))
    is_pair = isinstance(value, list) and len(value) == 2
    return is_pair and all(part is None or _TIME_VALUE.fullmatch(str(part)) for part in value)
