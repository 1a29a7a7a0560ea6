"""Utterances as batches of waveforms, tokens and SpecAugment masks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from steadytrain import InputError
from steadytrain.data import (
    Batch,
    Clip,
    Dataset,
    MemoryCache,
    Utterance,
    Utterances,
    read_audio,
    resample,
)
from steadytrain.nn import ctc_frames_needed
from steadytrain_recipes.asr_ctc.config import AsrConfig
from steadytrain_recipes.asr_ctc.encoders import Encoder
from steadytrain_recipes.asr_ctc.tokenizers import Tokenizer


class SpeechDataset(Dataset):
    def __init__(
        self,
        utterances: Utterances,
        tokenizer: Tokenizer,
        encoder: Encoder,
        config: AsrConfig,
        is_train: bool,
    ) -> None:
        self._frames = encoder.frames
        self._utterances, self._tokenizer, self._config = utterances, tokenizer, config
        self._cache = MemoryCache(config.data.cache_mb * is_train)
        self.batch_size = config.data.batch_seconds
        self.sizes = utterances.seconds
        if is_train and config.data.hold_out == "speakers":
            self.groups = [_speaker(utterance) for utterance in utterances]

    def __len__(self) -> int:
        return len(self._utterances)

    def batch(
        self, indices: Sequence[int], rngs: Sequence[np.random.Generator], training: bool
    ) -> Batch:
        utterances = [self._utterances[index] for index in indices]
        rows = [
            self._row(utterance, rng if training else None)
            for utterance, rng in zip(utterances, rngs, strict=True)
        ]
        tensors = {name: _padded([row[name] for row in rows]) for name in rows[0]}
        samples, counts = np.array([[len(row[key]) for row in rows] for key in ("audio", "tokens")])
        lengths = {"samples": samples, "token_counts": counts, "frames": self._frames(samples)}
        tensors |= {name: torch.from_numpy(values) for name, values in lengths.items()}
        return Batch(
            ids=[utterance.id for utterance in utterances],
            tensors=tensors,
            weights=[max(len(row["tokens"]), 1) for row in rows],
            texts={"text": [utterance.text for utterance in utterances]},
            files=[f"{utterance.clip.name} ({utterance.source})" for utterance in utterances],
            on_host=("tokens", "token_counts", "frames"),
        )

    def _audio(self, clip: Clip, speed_percent: int = 100) -> Tensor:
        def read() -> Tensor:
            if speed_percent == 100:
                return read_audio(clip, self._config.features.sample_rate)
            return resample(self._audio(clip), speed_percent, 100)

        return self._cache.get((clip, speed_percent), read)

    def _row(self, utterance: Utterance, rng: np.random.Generator | None) -> dict[str, np.ndarray]:
        augment, features = self._config.augment, self._config.features
        tokens, _ = self._tokenizer.encode(utterance.text)
        speed = augment.speed_percent(rng) if rng else 100
        try:
            audio = self._audio(utterance.clip, speed)
            # Speed must not decide whether it can be aligned: the start-up count would lie.
            shorter = (audio.numel() - 1) * min(speed, 100) // 100
            if speed != 100 and self._frames(shorter) < ctc_frames_needed(tokens):
                audio = self._audio(utterance.clip)
        except InputError as error:
            raise InputError(f"{utterance.source}: {error}") from None
        row = {"audio": audio.numpy(), "tokens": np.array(tokens, np.int64)}
        if rng is None:
            return row

        samples = len(row["audio"])
        frames, seconds = features.frames(samples), samples / features.sample_rate
        return row | {
            "kept_frames": augment.kept_frames(frames, seconds, rng),
            "kept_bins": augment.kept_bins(features.mels, rng),
        }


def _padded(rows: list[np.ndarray]) -> Tensor:
    """In NumPy, whose small copies cost a fraction of torch's."""
    padded = np.zeros((len(rows), max(map(len, rows))), rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)


def _speaker(utterance: Utterance) -> str:
    if utterance.speaker is None:
        raise InputError(f'{utterance.source}: add a "speaker", or set data.hold_out=utterances.')
    return utterance.speaker
