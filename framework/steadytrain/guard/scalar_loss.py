"""The loss of a user's loop: one number for a batch of any kind."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain._util.files import save_state
from steadytrain._util.tensors import children, map_tensors, rebuilt, tensors_in
from steadytrain.distributed.wrapped_model import WrappedModel
from steadytrain.doctor.replay.batches import named_tensors
from steadytrain.doctor.replay.case import Case, LossFunction
from steadytrain.errors import InputError
from steadytrain.guard.gradients import TrainedParameters
from steadytrain.guard.incidents import BATCH_STEM
from steadytrain.guard.step import BatchLoss, Step, StepLoss
from steadytrain.stability.precision import Precision, widen

_CALLS_WATCHED = 100


class BatchCopier:
    """The loss gets the batch's own tensors until it has once written to one, and then copies.

    A copy takes time, is not in pinned memory, and may round differently if its strides differ.
    So only the first calls have a spare copy, in case they are the first to write.
    """

    def __init__(self) -> None:
        self._calls, self._has_written = 0, False
        self._spare: tuple[Any, Any] | None = None

    def begin_step(self) -> None:
        self._spare = None

    def as_given(self, batch: Any) -> Any:
        """One of this step's micro-batches, as it was before any write."""
        return self._spare[1] if self._spare and self._spare[0] is batch else batch

    @contextmanager
    def copy_of(self, batch: Any) -> Iterator[Any]:
        if self._has_written:
            yield self.for_another_pass(self.as_given(batch))
            return
        given = self.before_use(batch)
        yield with_new_containers(batch)
        if (spare := given()) is not batch:
            self._spare = batch, spare

    def before_use(self, batch: Any) -> Callable[[], Any]:
        """Afterwards, the result gives the batch with its tensors as they are now."""
        self._calls += 1
        has_spare = self._has_written or self._calls <= _CALLS_WATCHED
        spare = map_tensors(torch.clone, batch) if has_spare else batch
        tensors = [tensor for tensor in tensors_in(batch) if not tensor.is_inference()]
        versions = [tensor._version for tensor in tensors]

        def given() -> Any:
            is_changed = versions != [tensor._version for tensor in tensors]
            self._has_written |= is_changed
            return spare if is_changed else batch

        return given

    def for_another_pass(self, batch: Any) -> Any:
        return with_new_containers(map_tensors(torch.clone, batch) if self._has_written else batch)


def with_new_containers(value: Any) -> Any:
    """Arrays are copied too, since nothing tells of a write to one."""
    if isinstance(value, np.ndarray):
        return value.copy()
    is_read_only = isinstance(value, Mapping) and not isinstance(value, MutableMapping)
    if is_read_only or not (inside := children(value)):
        return value
    return rebuilt(value, {name: with_new_containers(child) for name, child in inside.items()})


class MicroBatchLoss(StepLoss):
    """For one step. It knows each micro-batch's loss, and not each sample's."""

    def __init__(self, model: WrappedModel) -> None:
        self._model = model

    def size_in_bytes(self, step: Step, model: nn.Module) -> int:
        return sum(tensor.nbytes for tensor in _dense_tensors(self._batches(step)).values())

    def save(self, step: Step, model: nn.Module, folder: Path) -> None:
        """Only the batch, to look at: without the user's code, weights could not be replayed."""
        save_state(_dense_tensors(self._batches(step)), folder / BATCH_STEM)

    def _batches(self, step: Step) -> list[Any]:
        """As they were before the first pass."""
        return step.micro_batches


class ScalarLoss(MicroBatchLoss):
    def __init__(
        self,
        loss_fn: LossFunction,
        model: WrappedModel,
        parameters: TrainedParameters,
        copier: BatchCopier,
    ) -> None:
        super().__init__(model)
        self._loss_fn, self._parameters, self._copier = loss_fn, parameters, copier
        copier.begin_step()

    def forward(self, model: nn.Module, batch: Any) -> tuple[Tensor, BatchLoss]:
        with self._copier.copy_of(batch) as copied:
            loss = checked_loss(self._loss_fn, model, copied, self._parameters)
        return widen(loss), BatchLoss(loss.detach())

    def case(self, step: Step, model: nn.Module, precision: Precision) -> Case:
        def loss(_: nn.Module, batch: Any) -> Tensor:  # it may expect a wrapper's attributes
            return self._loss_fn(self._model.model, with_new_containers(batch))

        return Case(
            model,
            loss,
            self._batches(step),
            precision,
            step.loss_scale,
            step.random_starts,
            factors=step.factors,
            stability=self._model.flags.stability,
            can_scale_loss=precision == "fp16",
        )

    def _batches(self, step: Step) -> list[Any]:
        return [self._copier.as_given(batch) for batch in step.micro_batches]


def checked_loss(
    loss_fn: LossFunction, model: nn.Module, batch: Any, parameters: TrainedParameters
) -> Tensor:
    had_gradients = parameters.have_gradients()
    loss = loss_fn(model, batch)
    if not had_gradients and parameters.have_gradients():
        raise InputError(
            "loss_fn called backward, which would bypass the loss scale. Return the sum of "
            "your losses, and the guard will call it."
        )
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InputError(
            f"loss_fn(model, batch) must return a tensor that holds one number, not {found}. "
            "Return the mean loss."
        )
    if not loss.requires_grad:
        raise InputError(
            "The loss does not depend on any trainable parameter. Look for a detach, or a "
            "torch.no_grad() around the step."
        )
    return loss


def _dense_tensors(batches: list[Any]) -> dict[str, Tensor]:
    named = named_tensors(batches, "micro_batches") if batches[1:] else named_tensors(batches[0])
    return {name: t for name, t in named if t.layout == torch.strided and not t.is_nested}
