"""Decode every utterance, and say what is wrong with it."""

import hashlib
import io
from contextlib import suppress
from pathlib import Path

import numpy as np

from steadytrain._util.process import in_parallel
from steadytrain.batching.problems import Inspection, Problem, Problems
from steadytrain.data.audio.reading import read_channels
from steadytrain.data.cache import probe
from steadytrain.data.formats.shards.members import Member, open_member
from steadytrain.data.speech.utterances import Utterance, Utterances
from steadytrain.errors import InputError

_SILENT_RANGE = 2e-4  # -80 dB of full scale
_FULL_SCALE, _CLIPPED_SHARE = 0.99, 0.001


def inspect_speech(utterances: Utterances, problems: Problems, title: str) -> Inspection:
    inspection = Inspection(len(utterances), problems, utterances.seconds.tolist())
    first_with_id: dict[str, str] = {}
    listened = in_parallel(lambda index: _listen(utterances[index]), len(utterances), title)
    for index, (content, faults) in enumerate(listened):
        utterance = utterances[index]
        if "unreadable" in faults:
            inspection.unreadable[index] = f"{utterance.source}: {faults['unreadable']}"
        if utterance.id in first_with_id:
            faults["duplicate_id"] = (
                f"{first_with_id[utterance.id]} also has the id {utterance.id}."
            )
        first_with_id.setdefault(utterance.id, utterance.source)
        for kind, message in faults.items():
            problems.add(Problem(utterance.source, kind, message))
        if content:
            inspection.contents.setdefault(content, utterance.source)
    return inspection


class SpeechContents:
    """For `Dataset.contents`."""

    def __init__(self, utterances: Utterances) -> None:
        self._utterances = utterances

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return self._utterances.seconds[indices]

    def probe(self, index: int) -> bytes:
        clip = self._utterances[index].clip
        place = f"{clip.offset:.3f} {clip.channel}"
        if clip.kind == "shard":
            member = Member.unpacked(str(clip.path), clip.recipe)
            if not member.groups:  # or it would take a whole row group
                with open_member(member) as content:
                    return probe(content, place)
        elif clip.kind == "file":
            with suppress(OSError), Path(clip.path).open("rb") as content:
                return probe(content, place)
        return probe(io.BytesIO(), f"{clip.duration} {self._utterances[index].text}")

    def digest(self, index: int) -> bytes | None:
        return _listen(self._utterances[index])[0]


def is_silent(samples: np.ndarray) -> bool:
    return bool(np.ptp(samples, axis=0).max() < _SILENT_RANGE)


def _listen(utterance: Utterance) -> tuple[bytes | None, dict[str, str]]:
    clip, faults = utterance.clip, {}
    try:
        samples, _ = read_channels(clip)
    except InputError as error:
        return None, {"unreadable": str(error)}
    if not np.isfinite(samples).all():
        return None, {"non_finite": f"{clip.name} holds NaN or infinity."}
    if is_silent(samples):
        return None, {"silent": f"{clip.name} is silent."}
    if (share := np.mean(np.abs(samples) >= _FULL_SCALE)) > _CLIPPED_SHARE:
        faults["clipped"] = f"{share:.1%} of the samples of {clip.name} are at or above full scale."
    return hashlib.blake2b(samples.tobytes(), digest_size=12).digest(), faults
