"""Decode every utterance, and say what is wrong with it."""

import hashlib

import numpy as np

from steadytrain.batching.problems import Inspection, Problem, Problems
from steadytrain.data.audio.reading import read_channels
from steadytrain.data.speech.utterances import Utterance, Utterances
from steadytrain.data.threads import in_parallel
from steadytrain.errors import InputError

_SILENT_RANGE = 2e-4  # -80 dB of full scale
_FULL_SCALE, _CLIPPED_SHARE = 0.99, 0.001
_DECODING_TOLERANCE = 0.25  # seconds; an MP3's header counts frames that do not decode


def inspect_speech(utterances: Utterances, problems: Problems, title: str) -> Inspection:
    inspection = Inspection(len(utterances), problems, utterances.seconds.tolist())
    first_with_id: dict[str, str] = {}
    listened = in_parallel(lambda index: _listen(utterances[index]), len(utterances), title)
    for index, (content, faults) in enumerate(listened):
        utterance = utterances[index]
        if "unreadable" in faults:
            inspection.unreadable[index] = f"{utterance.source}: {faults['unreadable']}"
        if not utterance.text:
            faults["empty_text"] = "the transcript is empty."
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


def _listen(utterance: Utterance) -> tuple[bytes | None, dict[str, str]]:
    clip, faults = utterance.clip, {}
    try:
        samples, rate = read_channels(clip)
    except InputError as error:
        return None, {"unreadable": str(error)}
    if not np.isfinite(samples).all():
        return None, {"non_finite": f"{clip.name} holds NaN or infinity."}
    if np.ptp(samples, axis=0).max() < _SILENT_RANGE:
        return None, {"silent": f"{clip.name} is silent."}
    if (share := np.mean(np.abs(samples) >= _FULL_SCALE)) > _CLIPPED_SHARE:
        faults["clipped"] = f"{share:.1%} of the samples of {clip.name} are at or above full scale."
    if (clip.duration or 0) - (seconds := len(samples) / rate) > _DECODING_TOLERANCE:
        faults["duration_mismatch"] = f"{clip.name} is truncated: only {seconds:.2f} s decode."
    return hashlib.blake2b(samples.tobytes(), digest_size=12).digest(), faults
