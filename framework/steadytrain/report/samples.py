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
from steadytrain.report.metrics import media_type

_WORST, _SHOWN, _GRID_WIDTH = 15, 6, 1000
_MOST_BYTES, _TEXT_SHOWN = 2**23, 4000  # a larger preview is only linked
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


def previews(folder: Path) -> list[dict[str, Any]]:
    """A few, from the first to the last. Each has its `step`, `kind`, data `url` and `lines`."""
    files = sorted(folder.glob("step-" + "[0-9]" * 8 + ".*"))
    picks = {number * (len(files) - 1) // (_SHOWN - 1) for number in range(_SHOWN)} if files else {}
    found = []
    for file in (files[pick] for pick in sorted(picks)):
        (kind, mime), data, lines = media_type(file), file.read_bytes(), []
        if kind == "text":
            lines = data[:_TEXT_SHOWN].decode(errors="replace").splitlines()
        elif file.suffix == ".png":  # its description may list the prompts
            try:
                with Image.open(file) as picture:
                    lines = picture.info.get("Description", "").splitlines()
                    picture.thumbnail((_GRID_WIDTH, _GRID_WIDTH))
                    picture.save(smaller := io.BytesIO(), "png")
            except OSError:  # cut short by a crash
                continue
            data = smaller.getvalue()
        is_shown = kind in ("image", "audio", "video") and len(data) <= _MOST_BYTES
        url = _url(mime, data) if is_shown else file.absolute().as_uri()
        found.append(
            {"step": int(file.name[5:13]), "kind": is_shown and kind, "url": url, "lines": lines}
        )
    return found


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
