"""Blocks and losses that read the stability flags at run time. Each works in plain PyTorch."""

from steadytrain.distributed.cpu import fast_inference
from steadytrain.distributed.device import has_bf16_units
from steadytrain.nn.ctc import CtcLosses, ctc_loss
from steadytrain.nn.dit import (
    DiTBlock,
    DiTOutput,
    Modulation,
    TimestepEmbedding,
    modulate,
    modulate_into,
)
from steadytrain.nn.fused import cast_together
from steadytrain.nn.layers import (
    Dropout,
    FeedForward,
    GroupNorm,
    LayerNorm,
    Linear,
    ResidualAdd,
    RMSNorm,
    SelfAttention,
    length_mask,
    rotary_angles,
)
from steadytrain.stability.layout import find_blocks
from steadytrain.stability.zero_infinity import ctc_frames_needed

__all__ = [
    "CtcLosses",
    "DiTBlock",
    "DiTOutput",
    "Dropout",
    "FeedForward",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "Modulation",
    "RMSNorm",
    "ResidualAdd",
    "SelfAttention",
    "TimestepEmbedding",
    "cast_together",
    "ctc_frames_needed",
    "ctc_loss",
    "fast_inference",
    "find_blocks",
    "has_bf16_units",
    "length_mask",
    "modulate",
    "modulate_into",
    "rotary_angles",
]
