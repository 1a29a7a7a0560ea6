"""The guard inside another library's loop, which keeps its scaler, backward pass and update."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steadytrain._util.files import read_json, write_json
from steadytrain._util.seeding import RandomState
from steadytrain.distributed.wrapped_model import WrappedModel
from steadytrain.doctor.replay.case import Case
from steadytrain.errors import abridge
from steadytrain.guard.gradients import Optimizer, measure
from steadytrain.guard.scalar_loss import BatchCopier, MicroBatchLoss, with_new_containers
from steadytrain.guard.step import BatchLoss, Step
from steadytrain.guard.step_guard import StepGuard, raise_if_stopped
from steadytrain.guard.verdict import Action, StepKind, Verdict
from steadytrain.stability.buffers import BufferSnapshot
from steadytrain.stability.flags import Stability
from steadytrain.stability.patching import Forward, PatchedForward, is_patched
from steadytrain.stability.precision import Precision

log = logging.getLogger(__name__)

Scaler = torch.amp.GradScaler
_ALWAYS_LOGGED = ("skipped_steps", "spikes", "healed_steps")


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

    def forward(self, model: nn.Module, batch: Any) -> tuple[Tensor, BatchLoss]:
        raise NotImplementedError("the host runs both passes itself, in `rerun`")

    def rerun(self, step: Step, number: int) -> BatchLoss:
        """The host's forward and backward pass over one micro-batch, at the step's loss scale."""
        self.has_run_again = True
        if self._scaler:
            self._scaler.update(step.loss_scale)
        batch = self._copier.for_another_pass(step.micro_batches[number])
        return BatchLoss(self._reruns[number][0].forward_and_backward(batch).detach())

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


class HostGuard(StepGuard):
    """The host calls `record` for each micro-batch, and `finish_step` before it updates."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        scaler: Scaler | None,
        stability: Stability | None,
        incidents: Path | str | None,
        doctor: Mapping[str, Any] | None = None,
        checks_whole_model: bool = False,
    ) -> None:
        """`checks_whole_model` is for a host that clips gradients which no optimizer holds."""
        self._checks_whole_model = checks_whole_model
        # Autocast is the host's.
        super().__init__(model, optimizer, "fp32", stability, incidents, doctor=doctor)
        self._scaler = scaler if scaler and scaler.is_enabled() else None
        self._open: tuple[Step, HostLoss] | None = None

    @property
    def loss_scale(self) -> float:
        return float(self._scaler.get_scale()) if self._scaler else 1.0

    @property
    def recorded(self) -> int:
        """How many micro-batches the unfinished step has."""
        return len(self._open[0].micro_batches) if self._open else 0

    def logged_counts(self, section: str = "guard") -> dict[str, int]:
        counts = self.counts | {"healed_steps": len(self.cures)}
        shown = (name for name in counts if counts[name] or name in _ALWAYS_LOGGED)
        return {f"{section}/{name}": counts[name] for name in shown}

    def save(self, file: Path) -> None:
        write_json(self.state_dict(), file)

    def load(self, file: Path) -> None:
        self.load_state_dict(read_json(file))

    def number_from(self, steps_done: int) -> None:
        """So that messages and incidents number steps as the host does."""
        self._steps = steps_done

    def record(self, batch: Any, run: Callable[[], Tensor | None], rerun: Rerun) -> Tensor | None:
        """`run` is the host's first pass over `batch`. It gives the loss, or None to drop it."""
        if self._open is None:
            self._loss_scale.value = self.loss_scale
            host_loss = HostLoss(self._model, self._scaler, self._copier)
            self._model.follow_device([])
            step = Step(self._steps + 1, host_loss, [], [])
            step.buffers = BufferSnapshot(self._model.module)
            self._begin_pass(step, self.loss_scale)
            self._open = step, host_loss
        step, host_loss = self._open
        start = RandomState.now(self._model.device)
        as_given = self._copier.before_use(with_new_containers(batch))
        if (loss := run()) is None:
            return None
        step.micro_batches.append(as_given())
        step.random_starts.append(start)
        step.losses.append(BatchLoss(loss.detach()))
        step.factors.append(rerun.factor)
        host_loss.add(rerun)
        return loss

    def restore_spoiled_buffers(self) -> None:
        """Before a validation or checkpoint, which may come between two micro-batches."""
        if self._open and self._open[0].buffers.spoiled_names():
            self._open[0].buffers.restore()

    @contextmanager
    def outside_a_step(self) -> Iterator[None]:
        """Around a forward pass that no update follows, where only buffers can be harmed."""
        buffers = BufferSnapshot(self._model.module)
        yield
        if names := buffers.spoiled_names():
            buffers.restore()
            log.warning("A batch was left out of %s, which it made not finite.", abridge(names, 3))

    def drop_step(self) -> None:
        """For a step that the host will not finish."""
        self._open = None

    def finish_step(self) -> Verdict:
        """The gradients stay scaled. Raises `TrainingError` when the flags say to stop."""
        assert self._open
        (step, loss), self._open = self._open, None
        verdict = self._check(step)
        self._count(verdict)
        if self._scaler and loss.has_run_again:  # perhaps at a scale that was only a trial
            self._scaler.update(step.loss_scale)
        if not host_updates(verdict):
            self.parameters.zero_grad()
        raise_if_stopped(verdict)
        return verdict

    def _check(self, step: Step) -> Verdict:
        gradients, scale = measure(step, self._model, self.parameters), self._loss_scale
        if not gradients.is_finite and gradients.forward_is_finite and scale.value > scale.floor:
            loss, gradients = gradients.loss, self._recompute(step, scale.floor)
            step.loss_scale = scale.value
            if gradients.is_finite:
                # A scaler overflows now and then in a healthy run, so its own skip is taken.
                for gradient in gradients.tensors:
                    gradient.fill_(math.inf)
                reason = f"the gradients overflow at a loss scale of {scale.value:g}"
                kind = StepKind.OVERFLOW
                return Verdict(
                    step.number, kind, Action.SKIP, loss or 0.0, math.inf, reason, overflows=1
                )
        else:
            gradients = self._avoid_overflow(step, gradients)
        verdict, gradients = self._judge(step, gradients)
        verdict.clipped = verdict.updated and gradients.clip(verdict.max_norm)
        return verdict

    def _backward(self, step: Step) -> None:
        assert isinstance(step.loss, HostLoss)
        self.parameters.zero_grad()
        for number in range(len(step.micro_batches)):
            step.seed(number, self._model.device)
            with self._model.accumulating(is_last=number + 1 == len(step.micro_batches)):
                step.losses.append(step.loss.rerun(step, number))


def host_updates(verdict: Verdict) -> bool:
    """Whether the host goes on to its update, where its scaler catches an overflow."""
    return verdict.updated or verdict.kind is StepKind.OVERFLOW


def reserve_forward(module: nn.Module, forward: Forward) -> Forward | None:
    """Sets a forward that calls `forward`, and that flags will patch even once it is wrapped.

    None, with nothing changed, if flags have a place in this module already.
    """
    if is_patched(module):
        return None
    module.forward = forward
    PatchedForward.of(module)
    return module.forward
