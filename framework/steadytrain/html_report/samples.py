"""What the model made: its worst transcripts, or its samples over time."""

import base64
import io
from pathlib import Path
from typing import Any

import jiwer
from PIL import Image

from steadytrain.html_report.history import read_records

_WORST, _SHOWN, _GRID_WIDTH = 15, 6, 1000


def worst_utterances(results: Path) -> dict[str, list[dict[str, Any]]]:
    """By split. Each has `parts`: the kind of edit, its reference and its hypothesis."""
    found = {}
    for split in ("test", "valid"):
        records = read_records(results / f"{split}.jsonl")
        if records and {"reference", "hypothesis", "errors", "words"} <= records[0].keys():
            wrong = [record for record in records if record["errors"]]
            wrong.sort(key=lambda record: (-record["errors"], record["words"]))
            found[split] = [record | {"parts": _parts(record)} for record in wrong[:_WORST]]
    return found


def grids(previews: Path) -> dict[int, tuple[str, list[str]]]:
    """By step: a data URL, and the lines of the PNG's description, such as its prompts."""
    found = {}
    for step, file in _spread(previews, ".png").items():
        data = io.BytesIO()
        try:
            with Image.open(file) as picture:
                lines = picture.info.get("Description", "").splitlines()
                picture.thumbnail((_GRID_WIDTH, _GRID_WIDTH))
                picture.save(data, "png")
        except OSError:  # cut short by a crash
            continue
        found[step] = _url("image/png", data.getvalue()), lines
    return found


def sounds(previews: Path) -> dict[int, str]:
    """By step, as data URLs."""
    files = _spread(previews, ".wav")
    return {step: _url("audio/wav", file.read_bytes()) for step, file in files.items()}


def _spread(previews: Path, suffix: str) -> dict[int, Path]:
    """A few, from the first to the last."""
    files = sorted(previews.glob(f"step-[0-9]*[0-9]{suffix}"))
    picks = {number * (len(files) - 1) // (_SHOWN - 1) for number in range(_SHOWN)} if files else {}
    return {int(files[pick].stem.removeprefix("step-")): files[pick] for pick in sorted(picks)}


def _url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _parts(record: dict[str, Any]) -> list[tuple[str, str, str]]:
    aligned = jiwer.process_words(record["reference"], record["hypothesis"])
    reference, hypothesis = aligned.references[0], aligned.hypotheses[0]
    return [
        (
            part.type,
            " ".join(reference[part.ref_start_idx : part.ref_end_idx]),
            " ".join(hypothesis[part.hyp_start_idx : part.hyp_end_idx]),
        )
        for part in aligned.alignments[0]
    ]
