"""What scoring does to both a reference and its hypothesis."""

from collections.abc import Callable
from typing import Literal

from steadytrain import InputError
from steadytrain.data import TextConfig
from steadytrain.errors import import_extra
from steadytrain.pretrained import ModelFiles

Normalizer = Callable[[str], str]
NormalizerName = Literal["none", "simple", "whisper_basic", "whisper_english"]
_SPELLINGS_FILE = "normalizer.json"


def load_normalizer(name: NormalizerName, spellings: Callable[[], dict[str, str]]) -> Normalizer:
    if name == "none":
        return str
    if name == "simple":
        return TextConfig(case="lower", punctuation="remove", unicode="NFKC").normalize
    module = "transformers.models.whisper.english_normalizer"
    whispers = import_extra(module, "transformers", f"scoring.normalizer={name}")
    if name == "whisper_basic":
        return whispers.BasicTextNormalizer()
    return whispers.EnglishTextNormalizer(spellings())


def read_spellings(checkpoint: str) -> dict[str, str]:
    """Whisper's American spelling of each British one."""
    if not (spellings := ModelFiles("scoring.spellings", checkpoint).json(_SPELLINGS_FILE)):
        raise InputError(
            f"{checkpoint} has no {_SPELLINGS_FILE}. Set scoring.spellings to a Whisper checkpoint."
        )
    return spellings
