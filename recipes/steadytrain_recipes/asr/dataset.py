"""Utterances with their augmentation, and with what scoring reports of them."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from steadytrain.data import (
    Batch,
    Clip,
    SpeechDataConfig,
    SpeechDataset,
    Utterances,
    read_audio,
    resample,
)
from steadytrain_recipes import SPOKEN_DIGITS
from steadytrain_recipes.asr.augment import AugmentConfig
from steadytrain_recipes.asr.noise import NoiseAndReverb


class AsrDataset(SpeechDataset):
    """A subclass writes `row`, with `waveform` and, in training, `add_noise`."""

    def __init__(
        self,
        utterances: Utterances,
        data: SpeechDataConfig,
        augment: AugmentConfig,
        sample_rate: int,
        is_train: bool,
    ) -> None:
        super().__init__(utterances, data, is_train)
        self.sample_rate, self.augment = sample_rate, augment
        self.add_noise = NoiseAndReverb(augment, sample_rate)

    def waveform(self, clip: Clip, speed_percent: int = 100) -> Tensor:
        """It is cached, so do not change it in place."""

        def read() -> Tensor:
            if speed_percent == 100:
                return self.read(clip, self.sample_rate)
            return resample(self.waveform(clip), speed_percent, 100)

        return self.cache.get((clip, speed_percent), read)

    def batch(
        self, indices: Sequence[int], rngs: Sequence[np.random.Generator], training: bool
    ) -> Batch:
        batch = super().batch(indices, rngs, training)
        if training:
            return batch
        utterances = [self.utterances[index] for index in indices]
        details = [json.dumps({"speaker": u.speaker, "audio": _place(u.clip)}) for u in utterances]
        return replace(batch, texts=batch.texts | {"details": details})

    def at_step(self, batch: Batch, step: int) -> Batch:
        if step > self._unmasked_steps:
            return batch
        masks = {"kept_frames", "kept_bins"} & batch.tensors.keys()
        return replace(batch, tensors=batch.tensors | {m: torch.ones_like(batch[m]) for m in masks})

    @cached_property
    def _unmasked_steps(self) -> float:
        steps_in_epoch = float(self.utterances.seconds.sum() / self.batch_size)
        return self.augment.steps_without_masks(steps_in_epoch)


def example_speech(sample_rate: int) -> Tensor:
    """Over ten seconds of the bundled digits, to try an export on."""
    files = sorted(SPOKEN_DIGITS.glob("test/*.opus"))[:12]
    return torch.cat([read_audio(Clip(file), sample_rate) for file in files])


def _place(clip: Clip) -> dict[str, object] | None:
    keys = ("offset", "duration", "channel")
    place = {"path": str(clip.path)} | {key: getattr(clip, key) for key in keys}
    if clip.kind == "shard":
        return place | {"in_shard": clip.recipe}
    return place if clip.kind == "file" else None
