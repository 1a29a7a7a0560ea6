"""Lhotse's cuts, and its supervisions with their recordings."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from steadytrain.batching.problems import Problem, bad_row
from steadytrain.data.formats.tables.json_rows import Row, json_rows
from steadytrain.data.speech.utterances import Listed
from steadytrain.errors import InputError

_CUT_TYPES = ("MonoCut", "MultiCut", "MixedCut", "PaddingCut", "Cut")
_OVERHANG_SECONDS = 0.1


def read_lhotse(path: Path, first: dict[str, Any]) -> Iterator[Listed | Problem] | None:
    """None if `first`, the file's first object, is not one of Lhotse's."""
    if first.get("type") in _CUT_TYPES:
        return _each(json_rows(path), None)
    if {"sources", "sampling_rate"} <= first.keys():
        return _paired(path, _partner(path, "recordings", "supervisions"))
    names_audio = "supervisions" not in path.name and re.search("audio|path|wav", " ".join(first))
    if {"recording_id", "start", "duration"} <= first.keys() and not names_audio:
        return _paired(_partner(path, "supervisions", "recordings"), path)
    return None


def audio_sources(value: Any) -> Iterator[dict[str, Any]]:
    """Every audio source in a cut, including those of its tracks and impulse responses."""
    if isinstance(value, dict):
        yield from value.get("sources", ())
    for child in value.values() if isinstance(value, dict) else value:
        if isinstance(child, dict | list):
            yield from audio_sources(child)


def as_written(source: dict[str, Any]) -> str:
    """The source as a wav.scp entry would write it."""
    if source["type"] not in ("file", "command", "url") or not isinstance(source["source"], str):
        raise ValueError(f"audio of type '{source['type']}' cannot be read")
    return f"{source['source'].rstrip('| ')} |" if source["type"] == "command" else source["source"]


def _partner(path: Path, own: str, other: str) -> Path:
    name = path.name.replace(own, other).removesuffix(".gz")
    for partner in (path.with_name(name), path.with_name(f"{name}.gz")):
        if own in path.name and partner.is_file():
            return partner
    raise InputError(f"{path} holds only Lhotse's {own}. Put its {other} beside it, or give cuts.")


def _paired(recordings: Path, supervisions: Path) -> Iterator[Listed | Problem]:
    by_id = {}
    for row in json_rows(recordings):
        if isinstance(row, Problem):
            yield row
        else:
            by_id[str(row[1].get("id"))] = row[1]
    yield from _each(json_rows(supervisions), by_id)


def _each(
    rows: Iterable[Row | Problem], recordings: dict[str, Any] | None
) -> Iterator[Listed | Problem]:
    for row in rows:
        if isinstance(row, Problem):
            yield row
            continue
        source, values = row
        try:
            yield from _listed(source, values if recordings is None else _cut(values, recordings))
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            lack = f"{error} is missing" if isinstance(error, KeyError) else error
            yield bad_row(source, f"this is not a complete Lhotse cut with its audio: {lack}.")


def _cut(supervision: dict[str, Any], recordings: dict[str, Any]) -> dict[str, Any]:
    channel = supervision.get("channel", 0)
    return {key: supervision[key] for key in ("id", "start", "duration")} | {
        "type": "MultiCut" if isinstance(channel, list) else "MonoCut",
        "channel": channel,
        "recording": recordings[supervision["recording_id"]],
        "supervisions": [supervision | {"start": 0}],
    }


def _listed(source: str, cut: dict[str, Any]) -> Iterator[Listed | Problem]:
    spoken = sorted(_supervisions(cut, 0.0), key=lambda timed: timed[0])
    if not spoken:
        yield Problem(source, "no_supervision", "the cut has no transcript, and is skipped.")
        return
    duration = _duration(cut)
    if not 0 < duration < 1e12 or not 0 <= float(cut.get("start", 0)) < 1e12:
        raise ValueError("its start or duration is impossible")
    if any(max(-at, at + s["duration"] - duration) > _OVERHANG_SECONDS for at, s in spoken):
        message = "a supervision reaches outside the cut. Trim the cuts to their supervisions."
        yield Problem(source, "duration_mismatch", message, refuses=True)
        return
    text, speaker = " ".join(s["text"] for _, s in spoken), str(spoken[0][1].get("speaker") or "")
    row = Listed(source, str(cut["id"]), "", text, speaker, 0.0, duration, "seconds")
    row = row._replace(language=str(spoken[0][1].get("language") or ""))
    if cut["type"] == "MonoCut" and not cut["recording"].get("transforms"):
        (audio,) = (s for s in cut["recording"]["sources"] if cut["channel"] in s["channels"])
        channel = audio["channels"].index(cut["channel"]) if len(audio["channels"]) > 1 else None
        yield row._replace(audio=as_written(audio), offset=float(cut["start"]), channel=channel)
    else:
        cut = _audio_alone(cut)
        written = [as_written(audio) for audio in audio_sources(cut)]
        yield row._replace(audio=written[0], cut=cut)


def _supervisions(cut: dict[str, Any], offset: float) -> Iterator[tuple[float, dict[str, Any]]]:
    for track in cut.get("tracks", ()):
        if not track.get("mute"):
            yield from _supervisions(track["cut"], offset + track.get("offset", 0))
    for supervision in cut.get("supervisions") or ():
        if supervision.get("text") is not None:
            yield offset + supervision["start"], supervision


def _duration(cut: dict[str, Any]) -> float:
    if "tracks" not in cut:
        return float(cut["duration"])
    return max(track.get("offset", 0) + _duration(track["cut"]) for track in cut["tracks"])


def _audio_alone(value: Any) -> Any:
    """A copy without features, custom fields and supervisions."""
    if isinstance(value, list):
        return [_audio_alone(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {k: _audio_alone(v) for k, v in value.items() if k not in ("features", "custom")}
    return kept | ({"supervisions": []} if "supervisions" in kept else {})
