"""Utterances as batches of Whisper's features and tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steadytrain import InputError
from steadytrain.data import Batch, Problem, Problems, SplitName, Utterance, Utterances
from steadytrain_recipes.asr import AsrDataset
from steadytrain_recipes.whisper.checkpoint import Checkpoint
from steadytrain_recipes.whisper.config import WhisperConfig

_SPARE_SECONDS = 0.01  # a segment of 30 s may be a few samples longer
_NEIGHBOURS = 32  # on each side: they are likely to share a speaker, a language and a shard
_TIMED_SHARE, _FULL_SHARE = 0.8, 0.5
_MEAN_PAUSE, _LONGEST_LEAD = 0.6, 1.0  # seconds. Whisper's decoder allows no later first time
DETECT = -1
"""In place of a language's token."""


class WhisperDataset(AsrDataset):
    """A row's `tokens` follow its `opening`, which is <|notimestamps|> or its first time."""

    on_prepare: Callable[["WhisperDataset", torch.device], None] | None = None
    has_one_language = False
    """Whether all utterances that state no language share one."""

    def __init__(
        self,
        utterances: Utterances,
        checkpoint: Checkpoint,
        config: WhisperConfig,
        codes: Mapping[str, str | None],
        is_train: bool,
    ) -> None:
        """`codes` has the code of each language that the utterances state."""
        data = config.data
        super().__init__(utterances, data, config.augment, checkpoint.sample_rate, is_train)
        self._checkpoint, self._codes = checkpoint, codes
        self.join_probability = config.augment.join_probability if checkpoint.times else 0
        if data.batch_seconds is None:
            self.sizes, self.batch_size = None, data.batch_size
        else:  # no utterance counts for less than its share of the batch
            self.sizes = np.maximum(
                utterances.seconds, data.batch_seconds / (data.batch_size + 0.5)
            )

    def prepare(self, device: torch.device) -> None:
        super().prepare(device)
        if self.on_prepare:
            self.on_prepare(self, device)

    def padded_lengths(self, tensors: dict[str, Tensor], multiple: int) -> dict[str, int]:
        length = -(-tensors["tokens"].shape[1] // multiple) * multiple
        return {"tokens": min(length, self._checkpoint.most_tokens + 1)}

    def batch(
        self, indices: Sequence[int], rngs: Sequence[np.random.Generator], training: bool
    ) -> Batch:
        batch = super().batch(indices, rngs, training)
        weights = batch["token_counts"] + (batch["opening"] != self._checkpoint.no_timestamps)
        return replace(batch, weights=weights.tolist(), on_host=("language",))

    def row(self, utterance: Utterance, rng: np.random.Generator, training: bool) -> dict[str, Any]:
        checkpoint, augment = self._checkpoint, self.augment
        audio = self._audio(utterance, augment.speed_percent(rng) if training else 100)
        tokens = [checkpoint.no_timestamps, *checkpoint.encode(utterance.text)]
        if training and rng.random() < self.join_probability:
            audio, tokens = self._joined(utterance, audio, rng) or (audio, tokens)
        features = checkpoint.features(self.add_noise(audio, rng) if training else audio)
        if training:
            speech = features[:, : len(audio) // checkpoint.extractor.hop_length]
            speech *= augment.kept_frames(speech.shape[1], len(audio) / self.sample_rate, rng)
            speech *= augment.kept_bins(len(speech), rng)[:, None]
        language = checkpoint.languages.get(self._codes[utterance.language or ""] or "", DETECT)
        opening, *tokens = *tokens, checkpoint.end
        row = {"features": features, "language": language, "opening": opening}
        return row | {"tokens": np.array(tokens), "token_counts": len(tokens)}

    def _audio(self, utterance: Utterance, speed_percent: int) -> Tensor:
        checkpoint, audio = self._checkpoint, self.waveform(utterance.clip, speed_percent)
        if len(audio) > checkpoint.extractor.n_samples:  # slowed down, its end would be cut off
            audio = self.waveform(utterance.clip)
        if (seconds := len(audio) / self.sample_rate) > checkpoint.seconds + _SPARE_SECONDS:
            raise InputError(
                f"{utterance.clip.name} lasts {seconds:.2f} s, which is more than is listed, and "
                f"Whisper takes {checkpoint.seconds:g} s. Segment it."
            )
        return audio

    def _joined(
        self, utterance: Utterance, audio: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, list[int]] | None:
        """A window of long audio, as Whisper was trained on. None if the utterance has no room."""
        checkpoint, hop = self._checkpoint, self._checkpoint.frame_samples
        room, is_timed = checkpoint.extractor.n_samples, rng.random() < _TIMED_SHARE
        wanted = room if rng.random() < _FULL_SHARE else rng.integers(room)
        window, tokens, end = torch.zeros(room), [checkpoint.no_timestamps] * (not is_timed), 0
        for each, samples in chain([(utterance, audio)], self._neighbours(utterance, rng)):
            pause = min(rng.exponential(_MEAN_PAUSE), np.inf if end else _LONGEST_LEAD)
            start = end + int(pause * self.sample_rate * (rng.random() < 0.7))
            start = start if end else min(start, max(room - len(samples), 0))
            text, stop = checkpoint.encode(each.text), start + len(samples)
            if start >= room or len(tokens) + len(text) + 2 * is_timed > checkpoint.most_tokens:
                break
            if stop > room:
                if is_timed and end:  # of speech that the window cuts, Whisper gives only the start
                    window[start:], end = samples[: room - start], room
                    tokens += [checkpoint.times[start // hop]] * bool(text)
                break
            window[start:stop], end = samples, stop
            if is_timed and text:
                text = [checkpoint.times[start // hop], *text, checkpoint.times[stop // hop]]
            tokens += text
            if end >= wanted:
                break
        return (window[:end], tokens) if end and checkpoint.text_tokens(tokens) else None

    def _neighbours(
        self, utterance: Utterance, rng: np.random.Generator
    ) -> Iterator[tuple[Utterance, Tensor]]:
        """Training utterances of its language, in a random order, with their audio."""
        if (allowed := self.training_indices) is None or not self._may_join(utterance):
            return
        place = int(np.searchsorted(allowed, utterance.index))
        near = allowed[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS + 1]
        if self.blocks:  # another block would be read for one sample
            near = near[self.blocks.ids[near] == self.blocks.ids[utterance.index]]
        for other in map(self.utterances.__getitem__, rng.permutation(near).tolist()):
            if other.index == utterance.index or other.language != utterance.language:
                continue
            with suppress(InputError):  # its own row names it
                audio = self._audio(other, self.augment.speed_percent(rng))
                if audio.isfinite().all():
                    yield other, audio

    def _may_join(self, utterance: Utterance) -> bool:
        return self.has_one_language or bool(self._codes[utterance.language or ""])


def within_limits(
    utterances: Utterances, split: SplitName, checkpoint: Checkpoint, problems: Problems
) -> tuple[Utterances, set[int], set[int]]:
    """Those that Whisper can take, the tokens that they hold, and those that they start with."""
    is_short = utterances.seconds <= checkpoint.seconds + _SPARE_SECONDS

    def tokenize() -> dict[str, np.ndarray]:
        counts, used, first = np.zeros(len(utterances), np.int32), set[int](), set[int]()
        for index, text in enumerate(utterances.texts()):
            counts[index] = len(tokens := checkpoint.encode(text))
            if is_short[index] and len(tokens) <= checkpoint.most_tokens:
                used.update(tokens)
                first.add([*tokens, checkpoint.end][0])
        return {"counts": counts, "used": np.fromiter(used, int), "first": np.fromiter(first, int)}

    found = utterances.cached(f"whisper {checkpoint.fingerprint}", tokenize)
    kept = is_short & (found["counts"] <= checkpoint.most_tokens)
    for index in np.flatnonzero(~kept).tolist():
        utterance, seconds = utterances[index], utterances.seconds[index]
        if is_short[index]:
            fault = (
                f"has {found['counts'][index]} tokens, and Whisper takes {checkpoint.most_tokens}"
            )
            kind, fault = "too_many_tokens", f"{fault}. Segment it, or fix its transcript."
        else:
            fix = f", or set data.max_seconds={checkpoint.seconds:g}" * (split == "train")
            fault = f"lasts {seconds:.2f} s, and Whisper takes {checkpoint.seconds:g} s"
            kind, fault = "too_long", f"{fault}. Segment it{fix}."
        problems.add_for_sample(Problem(utterance.source, kind, f"{utterance.id} {fault}", True))
    return utterances.only(kept), set(found["used"].tolist()), set(found["first"].tolist())
