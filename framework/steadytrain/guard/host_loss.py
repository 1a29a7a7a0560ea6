"""The loss of a host: another library's loop, which runs forward and backward itself."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steadytrain.distributed.wrapped_model import WrappedModel
from steadytrain.doctor.case import Case
from steadytrain.guard.batch_copier import BatchCopier, with_new_containers
from steadytrain.guard.scalar_loss import MicroBatchLoss
from steadytrain.guard.step import BatchLoss, Step
from steadytrain.stability.precision import Precision

Scaler = torch.amp.GradScaler


class Rerun(NamedTuple):
    """How the host runs a micro-batch again. Both functions take the batch, and give its loss."""

    forward: Callable[[Any], Tensor]
    forward_and_backward: Callable[[Any], Tensor]
    factor: float
    """What the host multiplies that loss by, besides its loss scale."""
    sources: Sequence[str] = ()
    """Where each row comes from, if the host knows."""


class HostLoss(MicroBatchLoss):
    def __init__(self, model: WrappedModel, scaler: Scaler | None, copier: BatchCopier) -> None:
        super().__init__(model)
        self._scaler, self._copier = scaler, copier
        self._reruns: list[tuple[Rerun, Callable[[], torch.autocast]]] = []
        self.has_run_again = False

    def add(self, rerun: Rerun) -> None:
        """Under the autocast that the micro-batch ran in, which a replay would otherwise lack."""
        device = self._model.device.type
        dtype, is_on = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self._reruns.append((rerun, partial(torch.autocast, device, dtype, is_on)))

    def forward_and_backward(
        self, step: Step, number: int, model: WrappedModel, precision: Precision
    ) -> BatchLoss:
        self.has_run_again = True
        if self._scaler:
            self._scaler.update(step.loss_scale)
        batch = self._copier.for_another_pass(step.micro_batches[number])
        rerun, _ = self._reruns[number]
        return BatchLoss(rerun.forward_and_backward(batch).detach())

    def case(self, step: Step, model: nn.Module, precision: Precision) -> Case:
        """The host's autocast is inside each loss, and a replay sees which precision it gives."""
        return Case(
            model,
            [partial(_replayed_loss, *rerun) for rerun in self._reruns],
            step.micro_batches,
            precision,
            step.loss_scale,
            step.random_starts,
            factors=step.factors,
            stability=self._model.flags.stability,
            sources=[source for rerun, _ in self._reruns for source in rerun.sources],
            can_scale_loss=self._scaler is not None,
        )


def _replayed_loss(
    rerun: Rerun, autocast: Callable[[], torch.autocast], model: nn.Module, batch: Any
) -> Tensor:
    with autocast():
        return rerun.forward(with_new_containers(batch))
