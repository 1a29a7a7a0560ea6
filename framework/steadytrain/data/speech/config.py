"""The keys under `data` and `text` of a speech recipe, and how transcripts are normalised."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import ClassVar, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from steadytrain.batching.config import DataConfig
from steadytrain.config.section import Section
from steadytrain.fields import Names

_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201a\u201c\u201d\u201e", "'''\"\"\"")
_INVISIBLE = str.maketrans("", "", "\u00ad\u200b\u2060\ufeff")  # joiners affect spelling
_NOT_A_LETTER = re.compile(r"[^\w\s]|_")
_LATIN_ACCENTS = re.compile(r"(?<=[A-Za-z])[\u0300-\u036f]+")

_DOTLESS, _DOTTED = "\u0131", "\u0130"
_TURKIC = {"lower": str.maketrans(f"I{_DOTTED}", f"{_DOTLESS}i")}
_TURKIC["upper"] = str.maketrans(f"{_DOTLESS}i", f"I{_DOTTED}")
_LEAST_TURKIC_SHARE = 0.1


class SpeechDataConfig(DataConfig):
    needs_text: ClassVar[bool] = True
    free_on_resume = ("min_seconds", "max_seconds", "blank_transcripts", "allow_commands")
    size_limit = "max_seconds"

    batch_seconds: PositiveFloat = 24.0
    """Seconds of audio in a batch, padding included, before any speed perturbation."""
    min_seconds: NonNegativeFloat | None = None
    """Shorter training utterances are skipped, counted and named."""
    max_seconds: PositiveFloat | None = None
    """Longer training utterances are skipped. `data.valid` and `data.test` are never filtered."""
    blank_transcripts: bool = False
    """Use utterances whose transcript is empty, as recordings without speech. Otherwise they are
    bad samples."""
    hold_out: Literal["utterances", "speakers"] = "utterances"
    """Whether `valid_share` holds out utterances or whole speakers."""
    audio_column: Names = []  # noqa: RUF012 (pydantic copies defaults)
    """The audio column, if its name is not a standard one. Give several if the corpora differ."""
    text_column: Names = []  # noqa: RUF012
    """The transcript column, as for `audio_column`."""
    allow_commands: bool = False
    """Run the commands, and fetch the URLs, that data files hold. Only for files that you trust."""
    reader: str | None = None
    """The dotted path of a function that takes a path, and yields a dict for each utterance."""

    @model_validator(mode="after")
    def _limits_leave_room(self) -> Self:
        if self.max_seconds and (self.min_seconds or 0) > self.max_seconds:
            raise ValueError("data.min_seconds must not be over data.max_seconds")
        return self


class TextConfig(Section):
    """Whitespace always collapses to single spaces, and Unicode is always normalised."""

    case: Literal["keep", "lower", "upper"] = "keep"
    """The letter case of all transcripts. A letter with no capital of its own, such as `ß`,
    stays."""
    turkic: bool = False
    """Change case as Turkish and Azerbaijani do, where the capital of `i` has a dot."""
    punctuation: Literal["keep", "remove", "auto"] = "keep"
    """`remove` keeps only the `word_marks` inside words. `auto` removes punctuation for a CTC model
    that has no tokens for it, and otherwise keeps it."""
    word_marks: str = "'"
    """The punctuation that is not removed inside a word."""
    accents: Literal["keep", "remove"] = "keep"
    """`remove` affects only Latin letters. In other scripts, marks are vowels or change the
    letter."""
    straighten_quotes: bool = True
    """Curly quotes become straight ones."""
    unicode: Literal["NFC", "NFKC"] = "NFC"
    """The Unicode normal form. NFKC also folds ligatures and full-width forms."""
    replace: dict[str, str] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Literal replacements, made first and in order."""

    def normalize(self, text: str) -> str:
        if not text.isascii():
            text = unicodedata.normalize(self.unicode, text).translate(_INVISIBLE)
            text = text.translate(_STRAIGHT_QUOTES) if self.straighten_quotes else text
        for old, new in self.replace.items():
            text = text.replace(old, new) if old else text
        if self.case != "keep":
            text = self._in_case(text)
        if self.punctuation == "remove":
            text = _NOT_A_LETTER.sub(self._without_punctuation, text)
        if not text.isascii():
            if self.accents == "remove":
                text = _LATIN_ACCENTS.sub("", unicodedata.normalize("NFD", text))
            text = unicodedata.normalize("NFC", text)
        return " ".join(text.split())

    def _in_case(self, text: str) -> str:
        text = text.translate(_TURKIC[self.case]) if self.turkic else text
        if self.case == "lower":
            return text.replace(_DOTTED, "i").lower()  # which would leave its dot behind
        return text.upper() if text.isascii() else "".join(map(_capital, text))

    def _without_punctuation(self, match: re.Match[str]) -> str:
        mark, text, place = match[0], match.string, match.start()
        if not is_punctuation(mark):
            return mark
        is_inside = text[place - 1 : place].isalnum() and text[place + 1 : place + 2].isalnum()
        if is_inside and mark.replace("\u2019", "'") in self.word_marks:
            return mark
        # Scripts with wide punctuation put no spaces between words.
        return "" if unicodedata.east_asian_width(mark) in "WF" else " "


def is_punctuation(character: str) -> bool:
    """Many who write Hindi or Bengali type their full stop as `|`."""
    return character == "|" or unicodedata.category(character).startswith("P")


def is_turkic(texts: Iterable[str]) -> bool:
    """Whether they are written with a dotless i, and do not only name someone who has one."""
    found = [_DOTLESS in text or _DOTTED in text for text in texts]
    return sum(found) > _LEAST_TURKIC_SHARE * len(found)


@cache
def _capital(letter: str) -> str:
    """`str.upper` would write two letters alike, or one as two. A final sigma is a sigma."""
    capital = letter.upper()
    is_twin = capital == letter.title() and capital.lower() == letter.replace("\u03c2", "\u03c3")
    return capital if is_twin else letter
