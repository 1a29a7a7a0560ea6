"""The columns of a table that say where in its recording an utterance lies.

A time column that is not understood is refused, or each transcript would get a whole recording.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, permutations
from typing import Any, NamedTuple

from steadytrain.data.formats.tables.columns import ignoring, plain_name, words_in
from steadytrain.errors import AmbiguousTableError, InputError

_ROLES = {
    "start": ["offset", "start", "begin", "onset", "from", "tmin", "xmin", "t0"],
    "end": ["stop", "end", "finish", "to", "tmax", "xmax", "t1"],
    "duration": ["duration", "dur", "length", "len", "num", ""],
}
"""The first name wins. A unit alone, such as `seconds`, names a duration."""
_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["ms", "msec", "msecs", "millis", "millisecond", "milliseconds"], 1e-3),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], 60.0),
}
_SAMPLES = ("sample", "samples")
_TIME_NAME = re.compile(
    r"(?:segment|seg|clip|utterance|utt|audio|speech)?(?P<lead>timestamp|time|ts|t|sample)??"
    rf"(?P<word>{'|'.join(word for words in _ROLES.values() for word in words)})"
    rf"(?P<tail>timestamp|time|ts|at|offset)?(?:in)?(?P<unit>{'|'.join([*_UNITS, *_SAMPLES])})?"
)
_CLOCK_TIME = re.compile(r"(?:(\d{1,3}):)?(\d{1,2}):(\d{1,2}(?:\.\d+)?)")
_AMBIGUOUS = re.compile(r"([1-9]\d{0,2},|[1-9]\d?\.)\d{3}")  # thousands, or a fraction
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


class TimeColumn(NamedTuple):
    name: str
    word: str
    unit: str
    """Empty if the name states none."""


class Times(NamedTuple):
    start: TimeColumn | None = None
    end: TimeColumn | None = None
    duration: TimeColumn | None = None

    def of(self, row: Mapping[str, Any]) -> tuple[float, float | None, str]:
        """The offset, the duration, and their `Listed.extent`."""
        duration = _value(row, self.duration) or None  # to NeMo, 0 is the whole file
        if not (self.start or self.end):
            return 0.0, duration, "whole"
        start, end = _value(row, self.start), _value(row, self.end)
        unit = "samples" if any(c and c.unit in _SAMPLES for c in self) else "seconds"
        if not end:  # SpeechBrain writes a whole file as 0 to 0
            if start is None or end == start:
                return 0.0, duration if unit == "seconds" else None, "whole"
            return start, duration, unit
        start = start or 0.0
        if end <= start:
            raise ValueError(f"it ends at {end:g}, which is not after its start at {start:g}.")
        # SpeechBrain's `stop` counts samples. Under 100 of those would be no speech.
        is_stop = self.end and plain_name(self.end.name) == "stop"
        if is_stop and end.is_integer() and start.is_integer() and end - start >= 100:
            unit = "samples"
        return start, end - start, unit


def find_times(source: str, values: Mapping[str, Any]) -> Times:
    """`values` is the first row of the columns that have no other role."""
    named = [c for name, value in values.items() if (c := _time_column(name, value))]
    words = {column.word for column in named}
    roles = {word: role for role, names in _ROLES.items() for word in names}
    if "onset" in words and not words & set(_ROLES["end"]):
        roles["offset"] = "end"
    for first, second in (("from", "to"), ("t0", "t1"), ("tmin", "tmax"), ("xmin", "xmax")):
        if (first in words) != (second in words):  # alone, either may be anything
            named = [column for column in named if column.word not in (first, second)]
    for role in _ROLES:
        alike = [column for column in named if roles[column.word] == role]
        if len(alike) > 1 and any(_UNITS.get(column.unit) == 60 for column in alike):
            raise InputError(
                f"{source}: {alike[0].name} and {alike[1].name} may be two parts of one time. "
                f"Write it in one column, or set {ignoring(alike[0].name)}."
            )
    ranked = sorted(named, key=lambda c: (c.unit in _SAMPLES, list(roles).index(c.word)))
    times = Times(*(next((c for c in ranked if roles[c.word] == r), None) for r in Times._fields))
    return _with_units_agreed(source, times)


def seconds(value: Any, name: str, unit: str = "seconds") -> float | None:
    """Parses a time. A decimal comma and a clock time are accepted."""
    if value is None or value == "":
        return None
    number = value if type(value) is float else as_number(str(value).strip())
    if not 0 <= number < 1e12:
        raise ValueError(f"the {name} should be {unit}, such as 1.5, not {shown(value)}.")
    return number


def shown(value: Any) -> str:
    return json.dumps(value, default=repr, ensure_ascii=False)[:60]


def _time_column(name: str, value: Any) -> TimeColumn | None:
    match = _TIME_NAME.fullmatch(plain_name(name))
    if not match or isinstance(value, list):
        return None
    word, unit = match["word"], "samples" if match["lead"] == "sample" else match["unit"] or ""
    if not word and (match["lead"] or match["tail"] or not unit.startswith("sec")):
        return None
    if word in ("length", "len", "num") and not unit:  # it may be the text's
        return None
    # A bad value is an error under a standard name. Under another, the column is not a time.
    is_usual = word in ("offset", "start", "begin", "stop", "end", "duration")
    return TimeColumn(name, word, unit) if is_usual or _could_be_time(value) else None


def _with_units_agreed(source: str, times: Times) -> Times:
    start, end, duration = times
    if duration and (end or not start):  # the column is redundant, so use it only if it is certain
        is_exact = duration.unit not in _SAMPLES and _UNITS.get(duration.unit, 1) <= 1
        is_sure = is_exact and (duration.unit or duration.word == "duration")
        duration = duration if is_sure and not (end and end.unit in _SAMPLES) else None
    if start and (other := end or duration):
        stated = {column.unit for column in (start, other)}
        in_samples = {unit in _SAMPLES for unit in stated}
        is_doubtful = "" in stated and any(_UNITS.get(unit, 1) != 1 for unit in stated)
        if len(in_samples) > 1 or is_doubtful:
            raise AmbiguousTableError(
                f"{source}: the columns {start.name} and {other.name} seem to have different "
                "units. Give both one unit, and name it, as in start_ms and end_ms."
            )
    return Times(start, end, duration)


def _could_be_time(value: Any) -> bool:
    return value is None or value == "" or 0 <= as_number(str(value).strip()) < 1e9


def _value(row: Mapping[str, Any], column: TimeColumn | None) -> float | None:
    if column is None:
        return None
    value, scale = row[column.name], _UNITS.get(column.unit, 1.0)
    is_seconds = scale == 1 and column.unit not in _SAMPLES
    text = value if isinstance(value, str) else ""
    if not is_seconds and (":" in text or (scale <= 1 and _AMBIGUOUS.fullmatch(text))):
        raise ValueError(
            f"the {column.name} of {value} can be read in two ways. Write digits only."
        )
    try:
        number = seconds(value, column.name, "seconds" if is_seconds else "a number")
    except ValueError as error:
        raise ValueError(f"{error} If it holds no times, set {ignoring(column.name)}.") from None
    return number and number * scale


def as_number(text: str) -> float:
    """Parses a number or a clock time. NaN if it is neither."""
    if clock := _CLOCK_TIME.fullmatch(text := text.replace(",", ".")):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    try:
        return float(text)
    except ValueError:
        return math.nan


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
        raise AmbiguousTableError(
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
