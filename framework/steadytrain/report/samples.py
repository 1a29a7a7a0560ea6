"""What the model made: its worst transcripts, or its samples over time."""

import base64
import io
from pathlib import Path
from typing import Any

import jiwer
import soundfile
from PIL import Image

from steadytrain.data.audio.reading import Clip, read_audio
from steadytrain.errors import InputError, MachineError
from steadytrain.report.history import read_records

_WORST, _SHOWN, _GRID_WIDTH = 15, 6, 1000
_PLAYED_SECONDS, _PLAYED_RATE = 30.0, 16_000


def worst_utterances(results: Path, with_audio: bool) -> dict[str, list[dict[str, Any]]]:
    """By split. Each has `parts`: the kind of edit, its reference and its hypothesis.

    Its `sound` is a link to the recording or, `with_audio`, a copy.
    """
    found = {}
    for file in [
        results / "test.jsonl",
        *sorted(results.glob("test-*.jsonl")),
        results / "valid.jsonl",
    ]:
        records = read_records(file)
        if records and {"reference", "hypothesis", "errors", "words"} <= records[0].keys():
            wrong = [record for record in map(_in_its_unit, records) if record["errors"]]
            wrong.sort(key=lambda record: (-record["errors"], record["length"]))
            found[file.stem.replace("-", "/", 1)] = [
                record
                | {
                    "parts": _parts(record),
                    "sound": _sound(record) if with_audio else _link(record),
                }
                for record in wrong[:_WORST]
            ]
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


def _in_its_unit(record: dict[str, Any]) -> dict[str, Any]:
    if record.get("ranked_by") != "characters":
        return record | {"unit": "words", "length": record["words"]}
    counts = {"errors": record["character_errors"], "length": record["characters"]}
    return record | {"unit": "characters"} | counts


def _parts(record: dict[str, Any]) -> list[tuple[str, str, str]]:
    texts = (record.get(f"scored_{key}", record[key]) for key in ("reference", "hypothesis"))
    by_words = record["unit"] == "words"
    aligned = (jiwer.process_words if by_words else jiwer.process_characters)(*texts)
    reference, hypothesis = aligned.references[0], aligned.hypotheses[0]
    return [
        (
            part.type,
            (" " * by_words).join(reference[part.ref_start_idx : part.ref_end_idx]),
            (" " * by_words).join(hypothesis[part.hyp_start_idx : part.hyp_end_idx]),
        )
        for part in aligned.alignments[0]
    ]


def _link(record: dict[str, Any]) -> str | None:
    """It plays only on a machine that has the corpus."""
    if not isinstance(audio := record.get("audio"), dict) or "in_shard" in audio:
        return None
    if not (path := Path(audio.get("path", ""))).is_absolute() or "duration" not in audio:
        return None
    return f"{path.as_uri()}#t={audio['offset']:g},{audio['offset'] + audio['duration']:g}"


def _sound(record: dict[str, Any]) -> str | None:
    """As MP3, which every browser plays. Nothing is run or fetched: a run may be a stranger's."""
    if not isinstance(audio := record.get("audio"), dict) or "duration" not in audio:
        return None
    clip = Clip(
        audio["path"], audio["offset"], min(audio["duration"], _PLAYED_SECONDS), audio["channel"]
    )
    if "in_shard" in audio:
        clip = clip._replace(kind="shard", recipe=audio["in_shard"])
    try:
        samples = read_audio(clip, _PLAYED_RATE).nan_to_num().clamp(-1, 1).numpy()
    except (InputError, MachineError):  # the corpus has moved or changed
        return None
    soundfile.write(data := io.BytesIO(), samples, _PLAYED_RATE, format="MP3")
    return _url("audio/mpeg", data.getvalue())
