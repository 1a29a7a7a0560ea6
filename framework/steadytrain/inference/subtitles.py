"""Timed words as SRT or WebVTT."""

import html
import textwrap
from collections.abc import Iterator, Sequence

from steadytrain.recipe_extras import Word

FORMATS = ("srt", "vtt")
_LINE_LENGTH, _LONGEST_SECONDS, _PAUSE_SECONDS, _SHORTEST_SECONDS = 42, 7.0, 0.8, 1.0
_SENTENCE_ENDS = tuple(".?!\u3002\uff1f\uff01")


def subtitles(words: Sequence[Word], file_format: str) -> str:
    is_vtt, cues = file_format == "vtt", list(_cues(words))
    blocks = ["WEBVTT\n"] * is_vtt
    for number, cue in enumerate(cues, 1):
        following = cues[number].start if number < len(cues) else float("inf")
        end = min(max(cue.end, cue.start + _SHORTEST_SECONDS), following)
        times = " --> ".join(_time(t, "." if is_vtt else ",") for t in (cue.start, end))
        text = "\n".join(_lines(cue.text))
        # SRT has no escapes, and some readers take any line with an arrow for times.
        text = html.escape(text, quote=False) if is_vtt else text.replace("-->", "->")
        blocks.append(f"{number}\n" * (not is_vtt) + f"{times}\n{text}\n")
    return "".join(f"{block}\n" for block in blocks)


def _cues(words: Sequence[Word]) -> Iterator[Word]:
    """One ends with a sentence, at a pause, or before it would take over two lines or too long."""
    cue = None
    for word in (part for whole in words for part in _split_if_long(whole)):
        if cue:
            longer = Word(f"{cue.text} {word.text}", cue.start, word.end)
            fits = len(_lines(longer.text)) <= 2 and longer.end - longer.start <= _LONGEST_SECONDS
            goes_on = word.start - cue.end < _PAUSE_SECONDS and not cue.text.endswith(
                _SENTENCE_ENDS
            )
            if (fits and goes_on) or word.start <= cue.start:
                cue = longer
                continue
            yield cue
        cue = word
    if cue:
        yield cue


def _split_if_long(word: Word) -> Iterator[Word]:
    """In a script without spaces, a word is a whole passage. Its time is shared out evenly."""
    size, seconds = len(word.text), word.end - word.start
    count = max(-(-size // _LINE_LENGTH), int(seconds // _LONGEST_SECONDS) + 1 if size > 20 else 1)
    for part in range(count):
        text = word.text[size * part // count : size * (part + 1) // count]
        yield Word(text, *(word.start + seconds * n / count for n in (part, part + 1)))


def _lines(text: str) -> list[str]:
    return textwrap.wrap(text, _LINE_LENGTH, break_on_hyphens=False)


def _time(seconds: float, mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"
