"""What the datasets of speech recipes share."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from steadytrain.batching.dataset import Batch, Dataset, collate
from steadytrain.batching.identity import CachedKeys, Groups
from steadytrain.data.audio.reading import Clip, read_audio
from steadytrain.data.cache import MemoryCache
from steadytrain.data.speech.config import SpeechDataConfig
from steadytrain.data.speech.inspection import SpeechContents, is_silent
from steadytrain.data.speech.utterances import Utterance, Utterances
from steadytrain.errors import InputError

_FRAME_MULTIPLE = 8  # what tensor cores and the memory-efficient attention kernel align to


class SpeechDataset(Dataset):
    """Batches utterances of similar length, and names their files. A subclass makes each row."""

    _frame_multiple = 1

    def __init__(self, utterances: Utterances, config: SpeechDataConfig, is_train: bool) -> None:
        self.utterances, self.cache = utterances, MemoryCache(config.cache_mb * is_train)
        self.batch_size, self.sizes = config.batch_seconds, utterances.seconds
        self.blocks, self.corpus_numbers = utterances.blocks, utterances.corpus_numbers
        self._allows_silence = config.blank_transcripts
        if is_train and config.hold_out == "speakers":
            self.groups = _speakers(utterances)

    def __len__(self) -> int:
        return len(self.utterances)

    def sample_keys(self) -> Iterable[tuple[str, str]]:
        return CachedKeys(self.utterances.sample_keys, self.utterances.cached)

    def sample_file(self, index: int) -> str:
        return str(self.utterances[index].clip.path)

    def contents(self) -> SpeechContents:
        return SpeechContents(self.utterances)

    def read(self, clip: Clip, sample_rate: int) -> torch.Tensor:
        """As `read_audio`. Silence is refused: with a transcript, it teaches a model to invent."""
        audio = read_audio(clip, sample_rate)
        if not self._allows_silence and is_silent(audio.numpy()):
            raise InputError(f"{clip.name} is silent, but has a transcript. Restore the audio.")
        return audio

    def total_hours(self, indices: np.ndarray) -> float:
        return float(self.utterances.seconds[indices].sum()) / 3600

    def prepare(self, device: torch.device) -> None:
        """A GPU picks or builds kernels for each new shape, so there it meets fewer."""
        self._frame_multiple = _FRAME_MULTIPLE if device.type == "cuda" else 1

    def padded_lengths(self, tensors: dict[str, torch.Tensor], multiple: int) -> dict[str, int]:
        """On a GPU: by tensor, the length that gives the model a `multiple` of frames."""
        return {}

    def utterance(self, index: int) -> Utterance:
        """The one that `row` gets."""
        return self.utterances[index]

    @abstractmethod
    def row(self, utterance: Utterance, rng: np.random.Generator, training: bool) -> dict[str, Any]:
        """Arrays and numbers, for `collate`."""

    def batch(
        self, indices: Sequence[int], rngs: Sequence[np.random.Generator], training: bool
    ) -> Batch:
        utterances, rows = list(map(self.utterance, indices)), []
        for utterance, rng in zip(utterances, rngs, strict=True):
            try:
                rows.append(self.row(utterance, rng, training))
            except InputError as error:
                is_named = utterance.source in str(error)
                raise InputError(f"{utterance.source}: " * (not is_named) + str(error)) from None
        tensors, multiple = collate(rows), self._frame_multiple
        for name, length in (
            self.padded_lengths(tensors, multiple) if multiple > 1 else {}
        ).items():
            padding = [0, 0] * (tensors[name].ndim - 2) + [0, length - tensors[name].shape[1]]
            tensors[name] = functional.pad(tensors[name], padding)
        return Batch(
            ids=[utterance.id for utterance in utterances],
            tensors=tensors,
            texts={"text": [utterance.text for utterance in utterances]},
            files=list(map(_place, utterances)),
        )


def _place(utterance: Utterance) -> str:
    name = utterance.clip.name
    return name if name == utterance.source else f"{name} ({utterance.source})"


def _speakers(utterances: Utterances) -> Groups:
    if "" in (speakers := utterances.speakers()).names:
        source = utterances[int(np.argmax(speakers.numbers == speakers.names.index("")))].source
        raise InputError(f'{source}: add a "speaker", or set data.hold_out=utterances.')
    return speakers
