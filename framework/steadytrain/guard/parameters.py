"""The parameters that a guard's optimizers update."""

import logging
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from steadytrain.doctor.updates import held_by
from steadytrain.errors import InputError, abridge
from steadytrain.guard.blow_ups import Rates
from steadytrain.stability import shards
from steadytrain.stability.precision import is_narrow

log = logging.getLogger(__name__)

_LARGEST_SAFE_WEIGHT = 1e30
_MATRICES_WATCHED = 16


class Optimizer(Protocol):
    """What the guard uses of one."""

    @property
    def param_groups(self) -> list[dict[str, Any]]: ...

    def step(self) -> Any: ...


class TrainedParameters:
    """Also those outside the model, such as a loss's temperature, and groups added later."""

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], whole_model: bool = False
    ) -> None:
        """`whole_model` adds those that no optimizer holds, for a loop that clips them too."""
        self._model, self._optimizers, self._whole_model = model, optimizers, whole_model
        self._all: list[Tensor] = []
        self._listed: int | None = None
        self._dtypes_checked = {torch.float32}
        self._follow_optimizers()

    def clear_gradients(self) -> None:
        self._follow_optimizers()
        for parameter in self._all:
            parameter.grad = None

    def have_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self._all)

    def local_gradients(self) -> list[Tensor]:
        """Dense tensors that share the gradients' memory."""
        self._follow_optimizers()
        found = []
        for parameter in self._all:
            if (gradient := parameter.grad) is None:
                continue
            if gradient.is_sparse:
                parameter.grad = gradient.coalesce()
                gradient = parameter.grad.values()
            found.append(gradient if type(gradient) is Tensor else shards.local(gradient))
        self._check_dtypes({gradient.dtype for gradient in found})  # some may have been unfrozen
        return found

    def names(self) -> list[str]:
        """Of those in the model that an optimizer updates."""
        return held_by(self._optimizers, self._model)

    def narrow_optimizers(self) -> list[Optimizer]:
        """Those that update weights in half precision."""

        def is_in_half(group: dict[str, Any]) -> bool:
            return any(p.requires_grad and is_narrow(p) for p in group["params"])

        return [each for each in self._optimizers if any(map(is_in_half, each.param_groups))]

    def some_matrices(self) -> list[Tensor]:
        """From across the model, and this rank's share of each."""
        matrices = [p for p in self._all if p.requires_grad and p.ndim > 1]
        # An odd stride meets both of LoRA's matrices, of which one starts at zero.
        stride = len(matrices) // _MATRICES_WATCHED | 1
        return [shards.local(matrix.detach()) for matrix in matrices[::stride]]

    def rates(self) -> Rates:
        """A torch scheduler notes the peak in each group, and our trainer on its optimizer."""
        groups = self._groups()
        now = max(float(group.get("lr") or 0) for group in groups)
        peaks = [float(group.get("initial_lr") or 0) for group in groups]
        return Rates(now, max(now, *peaks, *(getattr(o, "peak_lr", 0) for o in self._optimizers)))

    def update_is_safe(self) -> bool:
        """Whether the next update stays in fp32's range. At usual rates this reads no tensor."""
        rate = max(
            float(group.get("lr") or 0) * max(1, group.get("weight_decay") or 0)
            for group in self._groups()
        )
        if rate <= 1:
            return True
        trained = (p for p in self._all if p.requires_grad and p.numel())
        largest = max(float(shards.whole(p.detach()).abs().max()) for p in trained)
        return (largest + 1) * rate < _LARGEST_SAFE_WEIGHT

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _follow_optimizers(self) -> None:
        groups = self._groups()
        if (listed := sum(len(group["params"]) for group in groups)) == self._listed:
            return
        own: dict[Tensor, None] = dict.fromkeys(self._model.parameters())
        given = dict.fromkeys(p for group in groups for p in group["params"])
        # In the model's order, so that the rounding of the norm does not depend on the groups.
        inside = (p for p in own if self._whole_model or p in given)
        self._all = [*inside, *(p for p in given if p not in own)]
        if own.keys().isdisjoint(given):
            raise InputError(
                "The optimizer holds none of the model's parameters. Build it from "
                "model.parameters(), after anything that replaces them."
            )
        self._check_dtypes({p.dtype for p in given if p.requires_grad})
        self._listed = listed

    def _check_dtypes(self, dtypes: set[torch.dtype]) -> None:
        if dtypes <= self._dtypes_checked:
            return
        names: dict[Tensor, str] = {p: name for name, p in self._model.named_parameters()}

        def stored_in(dtype: torch.dtype) -> str:
            found = (p for p in self._all if p.requires_grad and p.dtype == dtype)
            return abridge((names.get(p, "a parameter outside the model") for p in found), 3)

        fix = "Keep trainable weights in fp32 (p.data = p.data.float()); frozen ones may stay."
        if in_fp16 := stored_in(torch.float16):
            raise InputError(
                f"These trainable weights are in fp16, where Adam's epsilon is zero and an update "
                f"from finite gradients can be NaN: {in_fp16}. {fix}"
            )
        if in_bf16 := stored_in(torch.bfloat16):
            log.warning(
                "These trainable weights are in bf16, where small updates round away: %s. %s",
                *(in_bf16, fix),
            )
        self._dtypes_checked |= dtypes
