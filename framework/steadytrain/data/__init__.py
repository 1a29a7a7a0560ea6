"""Datasets, batches, and readers for speech and images."""

from steadytrain.batching.dataset import Batch, Contents, Dataset, SplitName, collate, corpus_paths
from steadytrain.batching.problems import Inspection, Problem, Problems
from steadytrain.data.audio.reading import (
    Clip,
    audio_files,
    import_torchaudio,
    read_audio,
    resample,
)
from steadytrain.data.audio.recording import Recording
from steadytrain.data.cache import ArrayCache
from steadytrain.data.images import (
    CaptionDataConfig,
    CaptionedImages,
    ImageCorpus,
    ImageDataConfig,
    image_contents,
    inspect_images,
    read_captioned,
    read_images,
    to_picture,
    to_pixels,
)
from steadytrain.data.memory_cache import MemoryCache
from steadytrain.data.speech import (
    SpeechDataConfig,
    SpeechDataset,
    TextConfig,
    Utterance,
    Utterances,
    inspect_speech,
    read_speech,
)
from steadytrain.data.speech.normalization import is_punctuation, is_turkic
from steadytrain.data.tensor_cache import TensorCache
from steadytrain.text_files import numbered_lines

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
