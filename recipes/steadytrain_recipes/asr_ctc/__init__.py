"""Speech recognition with CTC, on a Conformer or a pretrained encoder."""

from steadytrain_recipes.asr import FeatureConfig
from steadytrain_recipes.asr_ctc.config import AsrConfig
from steadytrain_recipes.asr_ctc.encoders import Encoder, EncoderConfig
from steadytrain_recipes.asr_ctc.model import ConformerConfig
from steadytrain_recipes.asr_ctc.recipe import AsrCtc
from steadytrain_recipes.asr_ctc.wav2vec2 import Wav2Vec2Config

__all__ = [
    "AsrConfig",
    "AsrCtc",
    "ConformerConfig",
    "Encoder",
    "EncoderConfig",
    "FeatureConfig",
    "Wav2Vec2Config",
]
