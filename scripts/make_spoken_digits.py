"""Synthesise the speech recipes' embedded corpus. Needs the espeak-ng program on PATH."""

import io
import json
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import torch
from torchaudio.functional import resample

OUT = Path(__file__).parents[1] / "recipes/steadytrain_recipes/spoken_digits"
RATE = 16_000
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
ACCENTS = ["en-us", "en-us-nyc", "en-gb", "en-gb-x-rp", "en-gb-scotland", "en-029"]
# Numbered near copies, such as iven2 and iven3, are left out: they would leak across splits.
VOICES = """adam Alex Alicia Andrea Andy Annie anika antonio aunty belinda benjamin boris caleb
croak david Denis Diogo ed f1 f2 f3 f4 f5 Gene grandma grandpa gustave Henrique Hugo iven Jacky john
kaukovalta klatt Lee linda m1 m2 m3 m4 m5 m6 m7 m8 marcelo Marco Mario max Michael michel miguel
Mike Nguyen norbert pablo paul pedro quincy rob robert sandro shelby steph travis victor zac"""
HELD_OUT_VOICES = 8
UTTERANCES_PER_VOICE = 16


def speak(text: str, voice: str, rng: np.random.Generator) -> np.ndarray:
    command = ["espeak-ng", "--stdout", "-v", f"{rng.choice(ACCENTS)}+{voice}"]
    command += ["-s", str(rng.integers(130, 200)), "-p", str(rng.integers(30, 70)), text]
    wav = subprocess.run(command, capture_output=True, check=True).stdout
    samples, rate = soundfile.read(io.BytesIO(wav), dtype="float32")
    audio = resample(torch.from_numpy(np.trim_zeros(samples)), rate, RATE).numpy()
    audio = np.pad(audio / np.abs(audio).max(), rng.integers(RATE // 50, RATE // 6, size=2))
    # Microphones never give digital silence.
    audio += rng.normal(0, 10 ** rng.uniform(-3, -2.3), len(audio))
    return audio * rng.uniform(0.2, 0.8)


def record(voice: str, rng: np.random.Generator, file_each: bool) -> Iterator[dict[str, object]]:
    """Write a voice's utterances, to one file or to a file each, and yield their manifest rows."""
    texts = [" ".join(rng.choice(DIGITS, rng.integers(1, 6))) for _ in range(UTTERANCES_PER_VOICE)]
    speaker = voice.lower()
    files: dict[str, list[np.ndarray]] = defaultdict(list)
    for number, text in enumerate(texts):
        name, clip = f"{speaker}-{number:02d}", speak(text, voice, rng)
        file = f"test/{name}.opus" if file_each else f"voices/{speaker}.opus"
        place = {"offset": sum(map(len, files[file])) / RATE, "duration": len(clip) / RATE}
        yield {"id": name, "audio_filepath": file, **place, "speaker": speaker, "text": text}
        files[file].append(clip)
    for file, clips in files.items():
        (OUT / file).parent.mkdir(parents=True, exist_ok=True)
        audio = np.concatenate(clips)
        soundfile.write(OUT / file, audio, RATE, "OPUS", format="OGG", compression_level=0.97)


def main() -> None:
    rng = np.random.default_rng(0)
    shuffled = rng.permutation(VOICES.split())
    test, valid, train = np.split(shuffled, [HELD_OUT_VOICES, 2 * HELD_OUT_VOICES])
    for split, voices in {"train": train, "valid": valid, "test": test}.items():
        # Test utterances get a file each, to try `transcribe` on.
        rows = [row for voice in sorted(voices) for row in record(voice, rng, split == "test")]
        (OUT / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
