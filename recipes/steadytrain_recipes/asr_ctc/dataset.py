"""Utterances as batches of waveforms, tokens and SpecAugment masks."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from steadytrain.data import Batch, Utterance, Utterances
from steadytrain.nn import ctc_frames_needed
from steadytrain_recipes.asr import AsrDataset, Tokenizer
from steadytrain_recipes.asr_ctc.config import AsrConfig
from steadytrain_recipes.asr_ctc.encoders import Encoder


class CtcDataset(AsrDataset):
    def __init__(
        self,
        utterances: Utterances,
        tokenizer: Tokenizer,
        encoder: Encoder,
        config: AsrConfig,
        is_train: bool,
    ) -> None:
        rate = config.features.sample_rate
        super().__init__(utterances, config.data, config.augment, rate, is_train)
        self._input_features = encoder.input_features
        self._frames, self._tokenizer, self._config = encoder.frames, tokenizer, config
        self._stride, self._reads_padding = encoder.stride, encoder.reads_padding

    def batch(
        self, indices: Sequence[int], rngs: Sequence[np.random.Generator], training: bool
    ) -> Batch:
        batch = super().batch(indices, rngs, training)
        weights = [max(count, 1) for count in batch["token_counts"].tolist()]
        return replace(batch, weights=weights, on_host=("tokens", "token_counts", "frames"))

    def padded_lengths(self, tensors: dict[str, Tensor], multiple: int) -> dict[str, int]:
        if self._reads_padding:
            return {}
        samples = tensors["audio"].shape[1]
        frames = -(-max(int(self._frames(samples)), 1) // multiple) * multiple
        # The most samples that give these frames, so that the audio has few shapes too.
        longer = range(samples, samples + (multiple + 2) * self._stride)
        lengths = {"audio": longer[bisect_right(longer, frames, key=self._frames) - 1]}
        for name in tensors.keys() & {"kept_frames", "second_kept_frames", "distortion"}:
            lengths[name] = self._config.features.frames(lengths["audio"])
        return lengths

    def row(self, utterance: Utterance, rng: np.random.Generator, training: bool) -> dict[str, Any]:
        augment, features = self._config.augment, self._config.features
        tokens, _ = self._tokenizer.encode(utterance.text)
        speed = augment.speed_percent(rng) if training else 100
        audio = self.waveform(utterance.clip, speed)
        # Speed must not decide whether it can be aligned: the start-up count would lie.
        shorter = (audio.numel() - 1) * min(speed, 100) // 100
        if speed != 100 and self._frames(shorter) < ctc_frames_needed(tokens):
            audio = self.waveform(utterance.clip)
        samples, row = audio.numel(), dict[str, Any](tokens=np.array(tokens, np.int64))
        if training:
            frames, seconds = features.frames(samples), samples / features.sample_rate
            for view in ("", "second_") if self._config.consistency else ("",):
                row[f"{view}kept_frames"] = augment.kept_frames(frames, seconds, rng)
                row[f"{view}kept_bins"] = augment.kept_bins(features.mels, rng)
            if augment.frequency_warp:
                row["warped_bins"] = augment.warped_bins(features.mels, rng)
            if augment.distortion:
                row["distortion"] = augment.distorted_frames(frames, rng)
            audio = self.add_noise(audio, rng)
        inputs, length = self._input_features(audio) or (audio.numpy(), samples)
        lengths = {"samples": length, "token_counts": len(tokens), "frames": self._frames(samples)}
        return {"audio": inputs} | row | lengths
