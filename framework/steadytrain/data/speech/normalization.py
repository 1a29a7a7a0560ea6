"""Normalise transcripts, safely for any writing system."""

import re
import unicodedata
from typing import Literal

from steadytrain.config.section import Section

_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201a\u201c\u201d\u201e", "'''\"\"\"")
_INVISIBLE = str.maketrans("", "", "\u00ad\u200b\u2060\ufeff")  # joiners affect spelling
_NOT_A_LETTER = re.compile(r"[^\w\s]|_")
_LATIN_ACCENTS = re.compile(r"(?<=[A-Za-z])[\u0300-\u036f]+")


class TextConfig(Section):
    """Whitespace always collapses to single spaces, and Unicode is always normalised."""

    case: Literal["keep", "lower", "upper"] = "keep"
    """The letter case of all transcripts."""
    punctuation: Literal["keep", "remove"] = "keep"
    """Removing punctuation keeps an apostrophe inside a word."""
    accents: Literal["keep", "remove"] = "keep"
    """Removed only from Latin letters: in other scripts, marks are vowels or change the letter."""
    straighten_quotes: bool = True
    """Curly quotes become straight ones."""
    unicode: Literal["NFC", "NFKC"] = "NFC"
    """NFKC also folds ligatures and full-width forms."""
    replace: dict[str, str] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Literal replacements, made first and in order."""

    def normalize(self, text: str) -> str:
        if not text.isascii():
            text = unicodedata.normalize(self.unicode, text).translate(_INVISIBLE)
            text = text.translate(_STRAIGHT_QUOTES) if self.straighten_quotes else text
        for old, new in self.replace.items():
            text = text.replace(old, new) if old else text
        if self.case != "keep":
            text = text.lower() if self.case == "lower" else text.upper()
        if self.punctuation == "remove":
            text = _NOT_A_LETTER.sub(_without_punctuation, text)
        if not text.isascii():
            if self.accents == "remove":
                text = _LATIN_ACCENTS.sub("", unicodedata.normalize("NFD", text))
            text = unicodedata.normalize("NFC", text)
        return " ".join(text.split())


def _without_punctuation(match: re.Match[str]) -> str:
    mark, text, place = match[0], match.string, match.start()
    if not unicodedata.category(mark).startswith("P"):
        return mark
    is_inside = text[place - 1 : place].isalnum() and text[place + 1 : place + 2].isalnum()
    if mark in "'\u2019" and is_inside:
        return mark
    # Scripts with wide punctuation put no spaces between words.
    return "" if unicodedata.east_asian_width(mark) in "WF" else " "
