"""Whisper on long audio, before and after a fine-tune, beside transformers' long-form decoding.

    python -m benchmarks.quality.whisper_long_form TEST --language pl --train TRAIN --steps 30

TEST's utterances are joined by pauses, some of them long, of silence and of noise. transformers
decodes the checkpoint and then the export, plainly and by the rules of Whisper's paper.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import jiwer
import numpy as np
import torch
import transformers

import steadytrain
from benchmarks.timing import machine
from steadytrain import Word
from steadytrain.cli import main as command
from steadytrain.data import TextConfig, read_audio, read_speech

RATE, NEAR_A_JOIN, LONG_PAUSE = 16_000, 0.5, 5.0
RULES = {"temperature": (0.0, 0.2, 0.4, 0.6, 0.8, 1.0), "compression_ratio_threshold": 1.35}
RULES |= {"logprob_threshold": -1.0, "no_speech_threshold": 0.6}
simplified = TextConfig(case="lower", punctuation="remove").normalize


class Joined(NamedTuple):
    samples: np.ndarray
    text: str
    spans: np.ndarray
    """Each utterance's start and end."""


def pause(rng: np.random.Generator) -> np.ndarray:
    """Digital silence, white noise, or the rumble and hum of a room."""
    seconds = rng.uniform(LONG_PAUSE, 40) if rng.random() < 0.12 else rng.uniform(0.2, 1.2)
    noise = rng.normal(size=int(seconds * RATE))
    hertz = np.fft.rfftfreq(len(noise), 1 / RATE)
    rumble = np.fft.irfft(np.fft.rfft(noise) / (hertz + 50), len(noise))
    room = rumble / rumble.std() + np.sin(2 * np.pi * 50 * np.arange(len(noise)) / RATE)
    return [0 * noise, noise, room][rng.integers(3)] * 10 ** rng.uniform(-3, -2)


def join(corpus: str, count: int, seed: int) -> Joined:
    rng, parts, texts = np.random.default_rng(seed), [], []
    for utterance in islice(read_speech(corpus, "test") or (), count):
        parts += [pause(rng), read_audio(utterance.clip, RATE).numpy()]
        texts.append(utterance.text)
    spans = np.cumsum(list(map(len, parts))).reshape(-1, 2) / RATE
    return Joined(np.concatenate([*parts, pause(rng)], dtype=np.float32), " ".join(texts), spans)


def by_transformers(
    name: str, audio: Joined, language: str, rules: Any
) -> tuple[list[Word], float]:
    """Its segments, and the seconds that they took."""
    model: Any = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype="float32")
    processor: Any = transformers.WhisperProcessor.from_pretrained(name)
    torch.manual_seed(0)
    started = time.perf_counter()
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
    inputs = processor(audio.samples, sampling_rate=RATE, return_tensors="pt", **whole)
    (segments,) = model.generate(
        **inputs, language=language, return_timestamps=True, return_segments=True, **rules
    )["segments"]
    texts = (processor.decode(s["tokens"], skip_special_tokens=True) for s in segments)
    found = [
        Word(t, float(s["start"]), float(s["end"])) for t, s in zip(texts, segments, strict=True)
    ]
    return found, time.perf_counter() - started


def errors(pieces: Sequence[Word], audio: Joined) -> str:
    found = jiwer.process_words(
        simplified(audio.text), simplified(" ".join(p.text for p in pieces))
    )
    starts, ends = audio.spans.T
    apart = (
        p
        for p in pieces
        if not ((starts - NEAR_A_JOIN < p.end) & (p.start < ends + NEAR_A_JOIN)).any()
    )
    invented = sum(len(simplified(piece.text).split()) for piece in apart)
    return f"WER {found.wer:.1%}, {found.deletions} deletions, {invented} words in pauses"


def timing(segments: Sequence[Word], audio: Joined) -> str:
    times = np.array([time for segment in segments for time in segment[1:]])
    near = np.abs(audio.spans.reshape(-1, 1) - times) <= NEAR_A_JOIN
    disorders = sum(later < earlier - 1e-3 for earlier, later in pairwise(times))
    return f"{near.any(1).mean():.0%} of joins have a time, {disorders} times out of order"


def compare(ours: str, theirs: str, audio: Joined, language: str, peers: Sequence[str]) -> None:
    model = steadytrain.load(ours, f"model.language={language}", "trainer.device=cpu")
    started = time.perf_counter()
    words = model.words(audio.samples, RATE)
    seconds = time.perf_counter() - started
    print(f"  steadytrain: {errors(words, audio)}, {seconds:.1f} s", flush=True)
    for name in peers:
        segments, taken = by_transformers(theirs, audio, language, RULES if name == "rules" else {})
        figures = f"{errors(segments, audio)}, {taken / seconds:.2f}x our time"
        print(f"  transformers, {name}: {figures}; {timing(segments, audio)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("test", help="a manifest, or a folder with a test split")
    parser.add_argument("--language", required=True)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--train", help="other utterances, to fine-tune on with the defaults")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--utterances", type=int, default=60, help="the most to join")
    parser.add_argument("--seed", type=int, default=0, help="of the pauses")
    parser.add_argument("--peers", nargs="*", default=["plain", "rules"])
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    audio = join(args.test, args.utterances, args.seed)
    print(f"{machine()}\n{args.model}, on {len(audio.samples) / RATE:.0f} s:")
    compare(args.model, args.model, audio, args.language, args.peers)
    if not args.train:
        return
    with tempfile.TemporaryDirectory() as scratch:
        run, export = (str(Path(scratch, name)) for name in ("run", "export"))
        settings = [f"model.pretrained={args.model}", f"data.train={args.train}", f"run.dir={run}"]
        command(["train", "recipe=whisper", *settings, f"trainer.max_steps={args.steps}"])
        command(["export", run, "--format", "transformers", "--out", export])
        print(f"After {args.steps} steps:")
        compare(run, export, audio, args.language, args.peers)


if __name__ == "__main__":
    main()
