"""Dropout that is cheap on a CPU, where torch draws a double for each value, on one thread."""

import torch
from torch import Tensor, nn

_LEVELS = 2**16
_DRAWS_IN_A_LONG = 4


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        is_plain = x.is_cpu and not torch.compiler.is_compiling()
        if not (self.training and is_plain and 0 < (dropped := round(self.p * _LEVELS)) < _LEVELS):
            return super().forward(x)
        *rows, width = x.shape
        longs = torch.empty(*rows, -(-width // _DRAWS_IN_A_LONG), dtype=torch.long)
        draws = longs.random_(-(2**63), None).view(torch.int16)[..., :width]
        kept = draws.ge_(dropped - _LEVELS // 2).to(x.dtype)  # booleans are slower to convert
        return x * kept.mul_(_LEVELS / (_LEVELS - dropped))
