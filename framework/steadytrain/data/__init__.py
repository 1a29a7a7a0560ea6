"""Datasets, batches, and readers for speech and images."""

from steadytrain._util.text import numbered_lines
from steadytrain.batching.dataset import Batch, Contents, Dataset, SplitName, collate, corpus_paths
from steadytrain.batching.problems import Inspection, Problem, Problems
from steadytrain.data.audio.reading import (
    Clip,
    Recording,
    audio_files,
    import_torchaudio,
    read_audio,
    resample,
)
from steadytrain.data.cache import ArrayCache, MemoryCache, TensorCache
from steadytrain.data.images.captions import CaptionDataConfig, CaptionedImages, read_captioned
from steadytrain.data.images.corpus import (
    ImageDataConfig,
    image_contents,
    inspect_images,
    read_images,
)
from steadytrain.data.images.files import ImageCorpus, to_picture, to_pixels
from steadytrain.data.speech.config import SpeechDataConfig, TextConfig, is_punctuation, is_turkic
from steadytrain.data.speech.corpus import read_speech
from steadytrain.data.speech.dataset import SpeechDataset
from steadytrain.data.speech.inspection import inspect_speech
from steadytrain.data.speech.utterances import Utterance, Utterances

__all__ = [
    "ArrayCache",
    "Batch",
    "CaptionDataConfig",
    "CaptionedImages",
    "Clip",
    "Contents",
    "Dataset",
    "ImageCorpus",
    "ImageDataConfig",
    "Inspection",
    "MemoryCache",
    "Problem",
    "Problems",
    "Recording",
    "SpeechDataConfig",
    "SpeechDataset",
    "SplitName",
    "TensorCache",
    "TextConfig",
    "Utterance",
    "Utterances",
    "audio_files",
    "collate",
    "corpus_paths",
    "image_contents",
    "import_torchaudio",
    "inspect_images",
    "inspect_speech",
    "is_punctuation",
    "is_turkic",
    "numbered_lines",
    "read_audio",
    "read_captioned",
    "read_images",
    "read_speech",
    "resample",
    "to_picture",
    "to_pixels",
]
