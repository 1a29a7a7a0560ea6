"""The CMU Sphinx layout: etc/NAME_SPLIT.fileids, etc/NAME_SPLIT.transcription and wav/."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from steadytrain.data.speech.utterances import Listed
from steadytrain.errors import InputError
from steadytrain.text_files import numbered_lines

SUFFIXES = (".fileids", ".transcription")
_TRANSCRIPT = re.compile(r"(?P<text>.*)\((?P<id>[^()]*)\)")


def read_sphinx(listing: Path) -> Iterator[Listed]:
    """`listing` is either of the two files."""
    fileids, transcription = (listing.with_suffix(suffix) for suffix in SUFFIXES)
    names, transcripts = list(numbered_lines(fileids)), list(numbered_lines(transcription))
    if len(names) != len(transcripts):
        raise InputError(
            f"{fileids} lists {len(names)} files, but {transcription} has {len(transcripts)} "
            "transcripts. They must match line by line."
        )
    for (number, written), (text_number, line) in zip(names, transcripts, strict=True):
        name = PurePosixPath(written.strip().replace("\\", "/"))
        match = _TRANSCRIPT.fullmatch(line.strip())
        if not match or PurePosixPath(match["id"].strip()).name.lower() != name.name.lower():
            raise InputError(
                f"{transcription}:{text_number}: the line should end with ({name.name}), to match "
                f"{fileids}:{number}."
            )
        text = re.sub(r"</?s>", " ", match["text"], flags=re.IGNORECASE)
        yield Listed(f"{fileids}:{number}", name.name, f"wav/{name}", text, name.parent.name)
