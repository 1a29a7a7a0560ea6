"""Manifests with no header: LJSpeech, fairseq, and a plain pair of path and text."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from steadytrain.batching.problems import Problem, bad_row
from steadytrain.data.audio.reading import AUDIO_SUFFIX_PATTERN, AUDIO_SUFFIXES
from steadytrain.data.speech.pipe_lists import read_pipe_list
from steadytrain.data.speech.utterances import Listed
from steadytrain.data.tables.delimited import split_cells
from steadytrain.errors import InputError
from steadytrain.text_files import numbered_lines

FAIRSEQ_SUFFIXES = (".wrd", ".ltr")
_PATH_THEN_DELIMITER = re.compile(rf'{AUDIO_SUFFIX_PATTERN}"? *([\t;,])', re.IGNORECASE)


def read_headerless(path: Path, needs_text: bool = True) -> Iterator[Listed | Problem]:
    for place, (_, line) in enumerate(islice(numbered_lines(path), 20)):
        if "|" in line:
            return read_pipe_list(path)
        if place == 0 and (pair := _PATH_THEN_DELIMITER.search(line)):
            return _pairs(path, pair[1])
        if not needs_text and line.rstrip().lower().endswith(AUDIO_SUFFIXES):
            paths = ((number, line.strip()) for number, line in numbered_lines(path))
            return (Listed(f"{path}:{number}", audio, audio, "") for number, audio in paths)
    if {".json", ".jsonl"} & set(path.suffixes):
        raise InputError(
            f"{path} does not start with a JSON object or an array of objects. Remove any text "
            "above the first one."
        )
    raise InputError(
        f"{path} has no header that names an audio and a text column. Add a line such as "
        "'audio,text', or set data.audio_column and data.text_column to the names that it has."
    )


def fairseq_labels(manifest: Path) -> Path | None:
    stem = manifest.name.removesuffix(".gz").rpartition(".")[0]
    labels = (manifest.with_name(stem + s + end) for s in FAIRSEQ_SUFFIXES for end in ("", ".gz"))
    return next(filter(Path.is_file, labels), None)


def read_fairseq(manifest: Path, labels: Path) -> Iterator[Listed | Problem]:
    rows = list(numbered_lines(manifest))
    root = rows.pop(0)[1].strip() if rows and "\t" not in rows[0][1].strip() else ""
    lines = [line for _, line in numbered_lines(labels, keep_blank=True)]
    if ".ltr" in labels.suffixes:  # letters with spaces between them, and | after each word
        lines = ["".join(line.split()).replace("|", " ") for line in lines]
    filled = [line for line in lines if line.strip()]
    # A blank line is an empty transcript, unless the count is right without it.
    texts = filled if len(filled) == len(rows) else lines
    if len(texts) < len(rows) or any(map(str.strip, texts[len(rows) :])):
        raise InputError(
            f"{manifest} lists {len(rows)} files below its root, but {labels} has {len(lines)} "
            "lines. They must match line by line."
        )
    for (number, line), text in zip(rows, texts, strict=False):
        name = split_cells(line, "\t")[0]
        audio = f"{root}/{name}" if root and not name.startswith("/") else name
        yield Listed(f"{manifest}:{number}", name, audio, text)


def _pairs(path: Path, delimiter: str) -> Iterator[Listed | Problem]:
    for number, line in numbered_lines(path):
        audio, *cells = split_cells(line, delimiter)
        if delimiter == "\t" and len(cells) == 1 and cells[0].isdecimal() and len(cells[0]) > 3:
            raise InputError(
                f"{path}:{number}: this looks like fairseq's count of samples. Put the .wrd or "
                ".ltr file beside it. If the number is the transcript, add a header."
            )
        if cells and not any(cells[1:]) and audio:
            yield Listed(f"{path}:{number}", audio, audio, cells[0])
        elif audio or any(cells):
            message = "with no header, a row should hold a path and a text. Add a header."
            yield bad_row(f"{path}:{number}", message)
