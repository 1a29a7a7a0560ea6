"""Speech corpora, in whichever layout they come."""

from steadytrain.data.speech.config import SpeechDataConfig
from steadytrain.data.speech.corpus import read_speech
from steadytrain.data.speech.dataset import SpeechDataset
from steadytrain.data.speech.inspection import inspect_speech
from steadytrain.data.speech.normalization import TextConfig
from steadytrain.data.speech.utterances import Utterance, Utterances

__all__ = [
    "SpeechDataConfig",
    "SpeechDataset",
    "TextConfig",
    "Utterance",
    "Utterances",
    "inspect_speech",
    "read_speech",
]
