"""The columns of a table that say where in its recording an utterance lies."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from steadytrain.data.tables.columns import ignoring, plain_name
from steadytrain.errors import InputError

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
            raise InputError(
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
