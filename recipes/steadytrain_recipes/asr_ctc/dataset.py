"""Utterances as batches of waveforms, tokens and SpecAugment masks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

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
        self._audio = MemoryCache(self._read, config.data.cache_mb * is_train)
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
        tensors = {name: pad_sequence([row[name] for row in rows], True) for name in rows[0]}
        tensors["samples"] = torch.tensor([len(row["audio"]) for row in rows])
        tensors["token_counts"] = torch.tensor([len(row["tokens"]) for row in rows])
        tensors["frames"] = self._frames(tensors["samples"])
        return Batch(
            ids=[utterance.id for utterance in utterances],
            tensors=tensors,
            weights=[max(len(row["tokens"]), 1) for row in rows],
            texts={"text": [utterance.text for utterance in utterances]},
            files=[f"{utterance.clip.name} ({utterance.source})" for utterance in utterances],
            on_host=("tokens", "token_counts", "frames"),
        )

    def _read(self, wanted: tuple[Clip, int]) -> Tensor:
        clip, speed_percent = wanted
        if speed_percent == 100:
            return read_audio(clip, self._config.features.sample_rate)
        return resample(self._audio[clip, 100], speed_percent, 100)

    def _row(self, utterance: Utterance, rng: np.random.Generator | None) -> dict[str, Tensor]:
        augment, features = self._config.augment, self._config.features
        tokens, _ = self._tokenizer.encode(utterance.text)
        speed = augment.speed_percent(rng) if rng else 100
        try:
            audio = self._audio[utterance.clip, speed]
            # Speed must not decide whether it can be aligned: the start-up count would lie.
            shorter = min(len(audio), (len(audio) - 1) * speed // 100)
            if speed != 100 and self._frames(shorter) < ctc_frames_needed(tokens):
                audio = self._audio[utterance.clip, 100]
        except InputError as error:
            raise InputError(f"{utterance.source}: {error}") from None
        row = {"audio": audio, "tokens": torch.tensor(tokens, dtype=torch.long)}
        if rng is None:
            return row

        frames, seconds = features.frames(len(audio)), len(audio) / features.sample_rate
        return row | {
            "kept_frames": torch.from_numpy(augment.kept_frames(frames, seconds, rng)),
            "kept_bins": torch.from_numpy(augment.kept_bins(features.mels, rng)),
        }


def _speaker(utterance: Utterance) -> str:
    if utterance.speaker is None:
        raise InputError(f'{utterance.source}: add a "speaker", or set data.hold_out=utterances.')
    return utterance.speaker
