"""Corpora that are folders with a fixed layout.

LibriSpeech has SPEAKER/CHAPTER/*.trans.txt, each beside its audio.
CMU Sphinx has etc/NAME_SPLIT.fileids, etc/NAME_SPLIT.transcription and wav/.
"""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from steadytrain._util.text import decode_together, numbered_lines
from steadytrain.batching.dataset import splits_named_in
from steadytrain.data.speech.utterances import Listed
from steadytrain.errors import InputError

LIBRISPEECH_SUFFIX = ".trans.txt"
SPHINX_SUFFIXES = (".fileids", ".transcription")
_TRANSCRIPT = re.compile(r"(?P<text>.*)\((?P<id>[^()]*)\)")


def transcript_files(folder: Path) -> Iterator[Path]:
    """`folder` is a subset, a speaker or a chapter. Subsets nested inside it are not searched."""
    for depth in ("", "*/", "*/*/"):
        for file in folder.glob(f"{depth}[!.]*{LIBRISPEECH_SUFFIX}"):
            if not splits_named_in(str(file.parent.relative_to(folder))):
                yield file


def read_librispeech(path: Path) -> Iterator[Listed]:
    decode_together(files := sorted(transcript_files(path)) if path.is_dir() else [path])
    for file in files:
        folder = file.parent.absolute()
        for number, line in numbered_lines(file):
            name, *text = line.split(maxsplit=1)
            speaker = name.partition("-")[0]
            yield Listed(f"{file}:{number}", name, f"{folder}/{name}", "".join(text), speaker)


def read_sphinx(listing: Path) -> Iterator[Listed]:
    """`listing` is either of the two files."""
    fileids, transcription = (listing.with_suffix(suffix) for suffix in SPHINX_SUFFIXES)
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
