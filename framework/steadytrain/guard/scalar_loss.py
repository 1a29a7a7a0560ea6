"""The loss of a plain loop: one number for a batch of any kind."""

import copy
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain.distributed.wrapped_model import WrappedModel
from steadytrain.doctor.batches import named_tensors
from steadytrain.doctor.case import Case
from steadytrain.errors import InputError
from steadytrain.guard.incident_folder import BATCH_STEM
from steadytrain.guard.step import BatchLoss, Step, StepLoss
from steadytrain.guard.tally import LossTally
from steadytrain.stability.flags import Stability
from steadytrain.stability.nested import map_tensors, tensors_in
from steadytrain.stability.precision import Precision, widen
from steadytrain.storage import save_state

LossFunction = Callable[[Any, Any], Tensor]


class BatchCopier:
    """A loss function may change its batch, as `pop` and `div_` do, and a second pass needs it.

    Tensors are copied for the first call, and after that only if a call has written to one.
    """

    def __init__(self) -> None:
        self._has_written: bool | None = None

    def call(self, loss_fn: LossFunction, model: nn.Module, batch: Any) -> Any:
        if self._has_written is not False:
            batch = map_tensors(torch.clone, batch)
        tensors = [tensor for tensor in tensors_in(batch) if not tensor.is_inference()]
        versions = [tensor._version for tensor in tensors]
        loss = loss_fn(model, _shallow_copy(batch))
        self._has_written = self._has_written or versions != [t._version for t in tensors]
        return loss


class ScalarLoss(StepLoss):
    def __init__(
        self, loss_fn: LossFunction, model: WrappedModel, stability: Stability, copier: BatchCopier
    ) -> None:
        self._loss_fn, self._model = loss_fn, model
        self._stability, self._copier = stability, copier

    def forward(self, model: nn.Module, batch: Any) -> tuple[Tensor, BatchLoss]:
        loss = self._copier.call(self._loss_fn, model, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(
                f"loss_fn(model, batch) must return a tensor that holds one number, not {found}. "
                "Return the mean loss."
            )
        return widen(loss), BatchLoss(loss.detach())

    def tally(self, step: Step, values: list[np.ndarray], zeroed_rows: int) -> LossTally:
        ranks, tally = self._model.ranks, LossTally()
        place = f" of rank {ranks.rank}" if ranks.size > 1 else ""
        for number, loss in enumerate(values):
            name = f"micro-batch {number}" if len(values) > 1 else "the batch"
            tally.add_sample(name + place, step.factor(number), step.factor(number) * loss.item())
        tally.zeroed = [f"a row of step {step.number}{place}"] * zeroed_rows
        return tally

    def case(self, step: Step, model: nn.Module, precision: Precision) -> Case:
        def loss(_: nn.Module, batch: Any) -> Tensor:  # it may expect a wrapper's attributes
            return self._loss_fn(self._model.model, _shallow_copy(batch))

        return Case(
            model,
            loss,
            step.micro_batches,
            precision,
            step.loss_scale,
            step.random_starts,
            factors=[step.factor(number) for number in range(len(step.micro_batches))],
            stability=self._stability,
        )

    def size_in_bytes(self, step: Step, model: nn.Module) -> int:
        return sum(tensor.nbytes for tensor in _dense_tensors(step).values())

    def save(self, step: Step, model: nn.Module, folder: Path) -> None:
        """Only the batch, to look at: without the user's code, weights could not be replayed."""
        save_state(_dense_tensors(step), folder / BATCH_STEM)


def _shallow_copy(batch: Any) -> Any:
    return copy.copy(batch) if isinstance(batch, MutableMapping | list) else batch


def _dense_tensors(step: Step) -> dict[str, Tensor]:
    batches = step.micro_batches
    named = named_tensors(batches, "micro_batches") if batches[1:] else named_tensors(batches[0])
    return {name: t for name, t in named if t.layout == torch.strided and not t.is_nested}
