"""From what a file or a table holds to the captions of one image."""

import re
import unicodedata
from typing import Any, Literal

MAX_CAPTION_BYTES = 100_000
CaptionLines = Literal["join", "first", "alternatives"]
# Other trainers replace these. Here the model would learn them as words.
_SYNTAX = {
    "ai-toolkit's placeholder for a trigger word": re.compile(r"\[(trigger|name)\]"),
    "a wildcard": re.compile(r"\{[^{}|]*\|[^{}]*\}"),
    "a separator for kohya's tag shuffling": re.compile(r"\|\|\||;;;"),
}


def captions_in_file(text: str, lines: CaptionLines | None) -> list[str]:
    """A line that ends with a comma goes on in the next. Raises ValueError with the fix."""
    found = tidied(re.split(r"(?<![,\s])\s*[\r\n](?!\s*,)", text))
    if len(found) > 1 and lines is None:
        raise ValueError(
            f"it has {len(found)} lines, which tools read in different ways. Set "
            "data.caption_lines to alternatives (one is drawn each time), first or join."
        )
    return (
        [" ".join(found)] if found and lines == "join" else found[: 1 if lines == "first" else None]
    )


def captions_in_cell(value: Any) -> list[str]:
    """A list holds alternatives, as in COCO. Raises ValueError with the fix."""
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str | int | None) for each in values):
        raise ValueError("the caption is not text. Give each row a text, or a list of texts.")
    return tidied([str(each) for each in values if each is not None])


def fault_of(caption: str, is_literal: bool) -> str | None:
    """With its fix."""
    if len(caption) > MAX_CAPTION_BYTES:
        return f"the caption has over {MAX_CAPTION_BYTES:,} characters."
    for meaning, pattern in () if is_literal else _SYNTAX.items():
        if found := pattern.search(caption):
            return (
                f"the caption has {found[0][:60]}, {meaning}, which is not supported. Write the "
                "plain words or, if it is meant as text, set data.literal_captions=true."
            )
    return None


def tidied(texts: list[str]) -> list[str]:
    """Without empty ones."""
    return [unicodedata.normalize("NFC", " ".join(text.split())) for text in texts if text.strip()]
