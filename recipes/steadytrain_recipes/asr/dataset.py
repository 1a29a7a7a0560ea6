"""Utterances with their augmentation, and with what scoring reports of them."""

import json
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from steadytrain.data import (
    Batch,
    Clip,
    SpeechDataConfig,
    SpeechDataset,
    Utterance,
    Utterances,
    read_audio,
    resample,
)
from steadytrain_recipes import SPOKEN_DIGITS
from steadytrain_recipes.asr.augment import AugmentConfig
from steadytrain_recipes.asr.noise import NoiseAndReverb


class AsrDataset(SpeechDataset):
    """A subclass writes `row`, with `waveform` and, in training, `add_noise`."""

    input_name = "audio"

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
        self._other_texts: dict[int, str] = {}
        # Decoding is far slower than resampling, so the other speeds must not crowd out the first.
        copies = len({1.0, *augment.speeds})
        self._caches_speeds = copies * decoded_mb(utterances, sample_rate) < data.cache_mb

    def waveform(self, clip: Clip, speed_percent: int = 100) -> Tensor:
        """It is cached, so do not change it in place."""
        if speed_percent == 100:
            return self.cache.get(clip, lambda: self.read(clip, self.sample_rate))
        change_speed = partial(resample, self.waveform(clip), speed_percent, 100)
        if self._caches_speeds:
            return self.cache.get((clip, speed_percent), change_speed)
        return change_speed()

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
        return batch if step > self._unmasked_steps else self.eased(batch)

    def eased(self, batch: Batch) -> Batch:
        masks = [name for name in batch.tensors if name.endswith(("kept_frames", "kept_bins"))]
        return replace(batch, tensors=batch.tensors | {m: torch.ones_like(batch[m]) for m in masks})

    def utterance(self, index: int) -> Utterance:
        utterance, text = self.utterances[index], self._other_texts.get(index)
        return utterance if text is None else replace(utterance, text=text)

    def with_swapped_targets(
        self, first: int, second: int, rngs: Sequence[np.random.Generator]
    ) -> Batch | None:
        swapped = copy(self)  # so that a subclass's own `batch` makes the rows
        texts = {first: self.utterances[second].text, second: self.utterances[first].text}
        swapped._other_texts = texts
        return (
            swapped.batch([first, second], rngs, False) if texts[first] != texts[second] else None
        )

    @cached_property
    def _unmasked_steps(self) -> float:
        steps_in_epoch = float(self.utterances.seconds.sum() / self.batch_size)
        return self.augment.steps_without_masks(steps_in_epoch)


def decoded_mb(utterances: Utterances, sample_rate: int) -> float:
    return float(utterances.seconds.sum()) * sample_rate * torch.float32.itemsize / 1e6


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
