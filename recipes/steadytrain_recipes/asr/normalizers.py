"""What scoring does to both a reference and its hypothesis."""

from collections.abc import Callable, Sequence
from typing import Literal

from steadytrain import InputError
from steadytrain.data import TextConfig, is_turkic
from steadytrain.errors import import_extra
from steadytrain.pretrained import ModelFiles

Normalizer = Callable[[str], str]
NormalizerName = Literal["none", "simple", "whisper_basic", "whisper_english"]
_SPELLINGS_FILE = "normalizer.json"


def load_normalizer(
    name: NormalizerName, spellings: Callable[[], dict[str, str]], references: Sequence[str] = ()
) -> Normalizer:
    """The `references` that it is for show which rules of letter case hold."""
    if name == "none":
        return str
    if name == "simple":
        turkic = is_turkic(references)
        return TextConfig(
            case="lower", turkic=turkic, punctuation="remove", unicode="NFKC"
        ).normalize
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
