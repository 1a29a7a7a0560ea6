"""What `transcribe` is given: audio files, folders of them, and manifests."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from steadytrain._util.paths import path_fault
from steadytrain.batching.config import DataConfig
from steadytrain.data.audio.reading import (
    AUDIO_SUFFIX_PATTERN,
    Clip,
    audio_files,
    audio_header,
    read_channels,
)
from steadytrain.data.formats.speech.layouts import is_manifest
from steadytrain.data.speech.config import SpeechDataConfig
from steadytrain.data.speech.corpus import read_speech
from steadytrain.data.speech.utterances import Utterance
from steadytrain.inference.trained_model import TrainedModel
from steadytrain.recipe_extras import Word


class _AudioListing(SpeechDataConfig):
    needs_text = False


class AudioInput(NamedTuple):
    path: str
    name: Path
    """For a file of its own below an output folder, without the suffix."""
    row: Utterance | None = None
    """If it comes from a manifest."""

    def words(self, trained: TrainedModel) -> list[Word]:
        if self.row is None:
            return trained.words(self.path)
        if self._is_whole_file(self.row.clip):  # which may have any length
            return trained.words(self.path, language=self.row.language)
        samples, rate = read_channels(self.row.clip)
        return trained.words(samples.mean(1), rate, self.row.language)

    def as_manifest_row(self) -> dict[str, Any]:
        """With all that it takes to find the same audio again."""
        if (row := self.row) is None:
            return {"path": self.path}
        clip = row.clip
        # Audio from a shard, a command or a Lhotse cut is no stretch of a file.
        values: dict[str, Any] = {"id": row.id, "path": None}
        if clip.kind in ("file", "url"):
            values["path"] = self.path
        if not self._is_whole_file(clip):
            values |= {"offset": clip.offset, "duration": clip.duration}
        more = {"channel": clip.channel, "speaker": row.speaker, "language": row.language}
        return values | {key: value for key, value in more.items() if value is not None}

    @staticmethod
    def _is_whole_file(clip: Clip) -> bool:
        is_plain = clip.kind == "file" and clip.channel is None and not clip.offset
        return is_plain and (clip.is_whole or (clip.duration or 0) >= audio_header(clip)[0])


def audio_inputs(argument: str, data: DataConfig) -> list[AudioInput]:
    if not path_fault(argument) and is_manifest(Path(argument)):
        keys = data.model_dump(include=set(_AudioListing.model_fields) - {"batch_seconds"})
        rows = read_speech(argument, "test", config=_AudioListing(**keys)) or ()
        return [AudioInput(str(u.clip.path), _file_name(u.id), u) for u in rows]
    if not os.path.isdir(argument):  # noqa: PTH112
        return [AudioInput(argument, Path(Path(argument).stem))]
    names = (file.relative_to(argument) for file in audio_files(argument))
    # Joined as text, to keep a leading ./
    return [AudioInput(os.path.join(argument, n), n.with_suffix("")) for n in names]  # noqa: PTH118


def _file_name(utterance_id: str) -> Path:
    """An id is often the audio's path, and must not lead out of the folder."""
    name = re.sub(f"{AUDIO_SUFFIX_PATTERN}(?=@|$)", "", utterance_id, flags=re.IGNORECASE)
    return Path(re.split(r"[/\\]", name)[-1].lstrip(".") or "_")
