"""Muon: momentum, orthogonalised by Newton-Schulz iteration (Jordan and others, 2024).

torch's own Muon iterates in bf16, one matrix at a time, which on a CPU without bf16 units takes
several times as long as the rest of the step. This one stacks equal shapes, and uses fp32 on a CPU.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from steadytrain.distributed.ranks import ALONE
from steadytrain.distributed.stacks import map_stack
from steadytrain.stability import shards

_POLYNOMIAL = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2  # matching it lets one learning rate serve both optimizers
_STACK_VALUES = 2**25  # bounds the working memory


class Muon(torch.optim.Optimizer):
    ranks = ALONE
    """Those that hold the same gradients, or shards of them. They divide the matrices."""

    def __init__(
        self, matrices: Iterable[Tensor], lr: float, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(matrices, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                if matrix.grad is not None:
                    by_shape[matrix.shape].append(matrix)
            for shape, matrices in by_shape.items():
                count = max(_STACK_VALUES // shape.numel(), 1)
                count *= self.ranks.size if shards.is_sharded(matrices[0]) else 1
                for start in range(0, len(matrices), count):
                    self._update(matrices[start : start + count], group)

    def _update(self, matrices: list[Any], group: dict[str, Any]) -> None:
        for matrix in matrices:
            if "momentum" not in self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        weights = [shards.local(matrix) for matrix in matrices]
        gradients = [shards.local(matrix.grad) for matrix in matrices]
        averages = [shards.local(self.state[matrix]["momentum"]) for matrix in matrices]
        torch._foreach_lerp_(averages, gradients, 1 - group["momentum"])
        nesterov = torch.stack(torch._foreach_lerp(gradients, averages, group["momentum"]))
        updates = map_stack(_orthogonalised, nesterov, matrices[0], self.ranks)
        rate = group["lr"] * _ADAMW_UPDATE_RMS * math.sqrt(max(matrices[0].shape))
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(weights, list(updates.contiguous()), alpha=rate)


def _orthogonalised(stack: Tensor) -> Tensor:
    is_tall = stack.shape[1] > stack.shape[2]
    x = stack.mT if is_tall else stack
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    linear, cubic, quintic = _POLYNOMIAL
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear
        )
    return (x.mT if is_tall else x).to(stack.dtype)
