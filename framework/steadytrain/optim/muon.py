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

from steadytrain.stability import shards

_POLYNOMIAL = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2  # matching it lets one learning rate serve both optimizers
_STACK_VALUES = 2**25  # bounds the working memory


class Muon(torch.optim.Optimizer):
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
                for start in range(0, len(matrices), count):
                    self._update(matrices[start : start + count], group)

    def _update(self, matrices: list[Any], group: dict[str, Any]) -> None:
        directions = []
        for matrix in matrices:
            if "momentum" not in self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
            average = self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - group["momentum"])
            nesterov = matrix.grad.lerp(average, group["momentum"])
            directions.append(shards.whole(nesterov))
        rate = group["lr"] * _ADAMW_UPDATE_RMS * math.sqrt(max(matrices[0].shape))
        for matrix, update in zip(matrices, _orthogonalised(torch.stack(directions)), strict=True):
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.sub_(shards.split_like(update, matrix), alpha=rate)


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
