"""The residual add, as a module, so that it has a name and takes hooks."""

import torch
from torch import Tensor, nn

from steadytrain.nn.fused import GatedAdd, may_fuse
from steadytrain.stability.flags import Stability
from steadytrain.stability.precision import compute_dtype, is_narrow


class ResidualAdd(nn.Module):
    """`stream + gate * branch`: in fp32 under `fp32_residual`, else in autocast's dtype."""

    stability_flag = "fp32_residual"

    def __init__(self, stability: Stability) -> None:
        super().__init__()
        self.stability = stability

    def forward(self, stream: Tensor, branch: Tensor, gate: Tensor | float = 1.0) -> Tensor:
        if self.stability.fp32_residual:
            dtype = torch.float32 if is_narrow(stream) else stream.dtype
        else:
            dtype = compute_dtype(stream)
        stream = stream.to(dtype)
        # Only a narrower operand may stay as it is. A wider one would promote the sum.
        if branch.dtype.itemsize >= dtype.itemsize:
            branch = branch.to(dtype)
        if not isinstance(gate, Tensor):
            return stream.add(branch, alpha=gate)
        if may_fuse() and stream.shape == branch.shape and gate.dtype == dtype == torch.float32:
            return GatedAdd.apply(stream, branch, gate)
        return stream + gate.to(dtype) * branch.to(dtype)
