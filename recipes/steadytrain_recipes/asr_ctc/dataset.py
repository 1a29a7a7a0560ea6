"""Utterances as batches of waveforms, tokens and SpecAugment masks."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steadytrain import InputError
from steadytrain.data import Batch, Dataset, MemoryCache, Utterance, Utterances, read_audio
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
        read = partial(read_audio, sample_rate=config.features.sample_rate)
        self._audio = MemoryCache(read, config.data.cache_mb * is_train)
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

    def _row(self, utterance: Utterance, rng: np.random.Generator | None) -> dict[str, Tensor]:
        try:
            audio = self._audio[utterance.clip]
        except InputError as error:
            raise InputError(f"{utterance.source}: {error}") from None
        tokens, _ = self._tokenizer.encode(utterance.text)
        row = {"audio": audio, "tokens": torch.tensor(tokens, dtype=torch.long)}
        if rng is None:
            return row

        augment, features = self._config.augment, self._config.features
        changed, needed = augment.change_speed(audio, rng), ctc_frames_needed(tokens)
        # Speed must not decide whether an utterance can be aligned: the start-up count would lie.
        if self._frames(min(len(audio), len(changed))) >= needed:
            audio = changed
        frames, seconds = features.frames(len(audio)), len(audio) / features.sample_rate
        return row | {
            "audio": audio,
            "kept_frames": torch.from_numpy(augment.kept_frames(frames, seconds, rng)),
            "kept_bins": torch.from_numpy(augment.kept_bins(features.mels, rng)),
        }


def _speaker(utterance: Utterance) -> str:
    if utterance.speaker is None:
        raise InputError(f'{utterance.source}: add a "speaker", or set data.hold_out=utterances.')
    return utterance.speaker
