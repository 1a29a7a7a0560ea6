"""The residual add, as a module, so that it has a name and takes hooks."""

import torch
from torch import Tensor, nn

from steadytrain.stability.flags import Stability
from steadytrain.stability.precision import compute_dtype


class ResidualAdd(nn.Module):
    """`stream + gate * branch`: in fp32 under `fp32_residual`, else in autocast's dtype."""

    stability_flag = "fp32_residual"

    def __init__(self, stability: Stability) -> None:
        super().__init__()
        self.stability = stability

    def forward(self, stream: Tensor, branch: Tensor, gate: Tensor | float = 1.0) -> Tensor:
        # Cast every operand: a single fp32 one would promote the sum whatever the flag says.
        if self.stability.fp32_residual:
            dtype = torch.promote_types(stream.dtype, torch.float32)
        else:
            dtype = compute_dtype(stream)
        stream, branch = stream.to(dtype), branch.to(dtype)
        if isinstance(gate, Tensor):
            return stream + gate.to(dtype) * branch
        return stream.add(branch, alpha=gate)
