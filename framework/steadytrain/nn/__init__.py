"""Blocks and losses that read the stability flags at run time. Each works in plain PyTorch."""

from steadytrain.nn.attention import FeedForward, SelfAttention, length_mask, rotary_angles
from steadytrain.nn.ctc import CtcLosses, ctc_loss
from steadytrain.nn.dit import DiTBlock, DiTOutput
from steadytrain.nn.dropout import Dropout
from steadytrain.nn.linear import Linear, fast_inference
from steadytrain.nn.modulation import Modulation, TimestepEmbedding, modulate
from steadytrain.nn.norms import GroupNorm, LayerNorm, RMSNorm
from steadytrain.nn.residual import ResidualAdd
from steadytrain.nn.weight_casts import cast_together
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
    "length_mask",
    "modulate",
    "rotary_angles",
]
