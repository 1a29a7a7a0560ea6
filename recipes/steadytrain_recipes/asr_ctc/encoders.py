"""What the recipe asks of a kind of model."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor, nn

from steadytrain import Component, Pretrained, Stability
from steadytrain_recipes.asr import FeatureConfig


class Encoder(ABC):
    """Its module takes `audio`, `samples`, and perhaps `kept_frames` and `kept_bins`. It returns
    logits and each utterance's frames, and its last layer is named `output`.
    """

    stride: int
    """Samples from one output frame to the next."""
    more_frames = ""
    """Advice for transcripts that are unalignable."""
    reads_padding = False
    """If padding reaches real frames, a batch gets no more of it than its utterances need."""
    window_seconds: float | None = None
    """How much audio to transcribe at once. None: as much as in training."""

    @abstractmethod
    def frames(self, samples: Any) -> Any:
        """The output frames of a number of samples, or of an array of them."""

    @abstractmethod
    def build(self, classes: int, stability: Stability) -> nn.Module: ...

    def input_features(self, audio: Tensor) -> tuple[np.ndarray, int] | None:
        """If a loader should compute them: what the module takes in place of audio and samples."""
        return None

    def own_tokens(self, kind: str) -> dict[str, Any] | None:
        """The stored tokenizer of a head that comes with the model, if that is to be used."""
        return None

    def pretrained(self, keeps_head: bool) -> Pretrained | None:
        return None


class EncoderConfig(Component):
    @abstractmethod
    def encoder(self, features: FeatureConfig, assets: dict[str, Any]) -> Encoder:
        """Add to `assets` whatever it takes to build the model again, with no other file."""
