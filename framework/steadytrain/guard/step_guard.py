"""The guard: forward, backward, verdict and update. `run_step` is the whole of a step."""

import copy
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from steadytrain._util.paths import local_path
from steadytrain.config.validation import validate
from steadytrain.distributed.wrapped_model import WrappedModel
from steadytrain.doctor.budget import DoctorConfig
from steadytrain.doctor.replay.case import LossFunction
from steadytrain.doctor.report import Report
from steadytrain.errors import InputError, shortened
from steadytrain.guard import arguments
from steadytrain.guard.blow_ups import BlowUp
from steadytrain.guard.gradients import (
    Gradients,
    Optimizer,
    TrainedParameters,
    describe_fault,
    measure,
)
from steadytrain.guard.incidents import IncidentHandler
from steadytrain.guard.policy import Policy
from steadytrain.guard.scalar_loss import BatchCopier, ScalarLoss
from steadytrain.guard.step import Step, has_graph
from steadytrain.guard.verdict import Action, StepCounters, StepKind, Verdict
from steadytrain.stability.buffers import BufferSnapshot
from steadytrain.stability.flags import Stability
from steadytrain.stability.precision import (
    LossScale,
    LossScaleConfig,
    Precision,
    autocast,
    fast_matmuls,
)

FORMAT_VERSION = 1


class StepGuard:
    """Takes training steps, so that a bad one never reaches weights, buffers or optimizer state.

    `model` may be under DDP or compiled, and `optimizer` may be a list. The guard runs autocast at
    `precision` and scales an fp16 loss. Without `stability` it leaves every finite step as it is.
    With one, it applies those flags to the model, and clips as they say.
    Each kind of bad step is diagnosed, and stored under `incidents` if that is given.
    The first batch is also checked for faults that leave it finite.
    `loss_scale` and `doctor` take the config keys of `trainer.loss_scale` and `doctor`.
    """

    _checks_whole_model = False

    def __init__(
        self,
        model: nn.Module | WrappedModel,
        optimizer: Optimizer | Sequence[Optimizer],
        precision: Precision = "fp32",
        stability: Stability | None = None,
        incidents: Path | str | None = None,
        *,
        loss_scale: Mapping[str, Any] | None = None,
        doctor: Mapping[str, Any] | None = None,
    ) -> None:
        arguments.check(model, precision, stability)
        scaling = validate(LossScaleConfig, loss_scale or {}, "loss_scale")
        budgets = validate(DoctorConfig, doctor or {}, "doctor")
        folder = None if incidents is None else local_path(incidents).absolute()
        self._optimizers = arguments.optimizers(optimizer)
        self._model = model if isinstance(model, WrappedModel) else WrappedModel(model)
        self.parameters = TrainedParameters(
            self._model.module, self._optimizers, self._checks_whole_model
        )
        self._stability = self._model.apply_flags(stability)
        self.policy = Policy(self._stability)
        self.counters = StepCounters(self._stability, logs=self._model.ranks.is_main)
        self._incidents = IncidentHandler(self._model, precision, self._stability, budgets, folder)
        self._loss_scale = LossScale(scaling, enabled=precision == "fp16")
        self._precision = precision
        self._copier, self._steps = BatchCopier(), 0
        self._has_checked = False

    def run_step(self, step: Step) -> Verdict:
        """Internal. Take one step. The trainer calls this method, as do `step` and `accumulate`."""
        with self._undoing_errors(step):
            # Gradients. In fp16, the pass is repeated at a lower loss scale while they overflow.
            gradients = self._compute_gradients(step, self._loss_scale.value)
            gradients = self._avoid_overflow(step, gradients)

            # Verdict. The doctor diagnoses a bad step, and may heal it. Then the policy decides.
            verdict, gradients = self._judge(step, gradients)

        # Update. Nothing else changes the weights or the optimizers' state.
        if verdict.updated:
            verdict.clipped = gradients.unscale_and_clip(verdict.max_norm)
            step.has_begun_update = True
            for optimizer in self._optimizers:
                optimizer.step()
            self._loss_scale.count_good_step()
        self._count(verdict)
        return verdict

    def _backward(self, step: Step) -> None:
        model, device = self._model, self._model.device
        self.parameters.zero_grad()
        for number, batch in enumerate(step.micro_batches):
            step.seed(number, device)
            is_last = number + 1 == len(step.micro_batches)
            with model.accumulating(is_last), fast_matmuls(device, self._precision):
                with autocast(device, self._precision):
                    # This calls the recipe's `losses`, or your `loss_fn`, inside any DDP or FSDP.
                    loss, detached = model.call(partial(step.loss.forward, model.model, batch))
                factor = step.loss_scale * step.factors[number]  # the factors make the sum a mean
                (loss if factor == 1 else loss * factor).backward(retain_graph=has_graph(batch))
            step.losses.append(detached)

    def step(self, loss_fn: LossFunction, batch: Any) -> Verdict:
        """Take one step on `loss_fn(model, batch)`, which returns the batch's mean loss.

        It may be called more than once. Raises `TrainingError` when `stability` says to stop.
        """
        return self.accumulate(loss_fn, [batch])

    def accumulate(
        self,
        loss_fn: LossFunction,
        micro_batches: Iterable[Any],
        weights: Iterable[float] | None = None,
    ) -> Verdict:
        """Take one step on the mean loss of several micro-batches: gradient accumulation.

        `weights`, such as each one's count of samples or tokens, make it a weighted mean.
        """
        batches = arguments.micro_batches(micro_batches)
        factors = arguments.shares(weights, len(batches))
        arguments.check_loss_function(loss_fn)
        self._model.follow_device(batches)
        loss = ScalarLoss(loss_fn, self._model, self.parameters, self._copier)
        verdict = self.run_step(Step(self._steps + 1, loss, batches, factors))
        raise_if_stopped(verdict)
        return verdict

    @property
    def stability(self) -> Stability:
        """The flags in force. Changes to its fields apply from the next step."""
        return self._stability

    @property
    def counts(self) -> dict[str, int]:
        """The totals of skipped steps, spikes, clipped steps and so on."""
        return dict(self.counters.counts)

    @property
    def loss_scale(self) -> float:
        return self._loss_scale.value

    @property
    def cures(self) -> list[dict[str, Any]]:
        """The `step` and the `cure` of each healing."""
        return list(self._incidents.healed)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON values: the loss scale, recent losses, counts, and the cures applied."""
        state = {
            "format_version": FORMAT_VERSION,
            "steps": self._steps,
            "has_checked": self._has_checked,
            "loss_scale": self._loss_scale.state_dict(),
            "policy": self.policy.state_dict(),
            "counts": self.counters.counts,
            "healed": self._incidents.healed,
        }
        return copy.deepcopy(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state, and apply the stored cures to the model again."""
        state = upgraded_state(state)
        self._steps, self._has_checked = state["steps"], state["has_checked"]
        self._loss_scale.load_state_dict(state["loss_scale"])
        self.policy.load_state_dict(state["policy"])
        self.counters.counts |= state["counts"]
        self._incidents.restore_cures(state["healed"])

    def note_rollback(self, earlier: Mapping[str, Any]) -> None:
        """Internal. `earlier` is the checkpoint's `state_dict`. Counts and cures are not undone."""
        earlier = upgraded_state(earlier)
        self._steps = earlier["steps"]
        self._loss_scale.load_state_dict(earlier["loss_scale"])
        self.policy.note_rollback(earlier["policy"], self._steps)

    def dry_run(self, step: Step) -> None:
        """Internal. Run forward and backward without an update, to see whether memory suffices."""
        with self._undoing_errors(step):
            self._compute_gradients(step, self._loss_scale.value)
        step.buffers.restore()

    @contextmanager
    def _undoing_errors(self, step: Step) -> Iterator[None]:
        """An exception before the update leaves no trace of the step."""
        step.buffers, loss_scale = BufferSnapshot(self._model.module), self._loss_scale.state_dict()
        try:
            yield
        except BaseException:
            step.buffers.restore()
            self._loss_scale.load_state_dict(loss_scale)
            raise

    def _begin_pass(self, step: Step, loss_scale: float) -> None:
        flags = self._model.flags
        flags.begin_step(loss_scale * self._model.ranks.size)  # the ranks' gradients are averaged
        step.loss_scale, step.zeroed_before = loss_scale, flags.zeroed_samples
        step.losses, step.error = [], None

    def _compute_gradients(self, step: Step, loss_scale: float) -> Gradients:
        self._begin_pass(step, loss_scale)
        try:
            self._backward(step)
        except Exception as error:
            # With several ranks, the others would wait for ever for this one's backward pass.
            if self._model.ranks.size > 1 or not self._incidents.is_caused_by_nan(error, step):
                raise
            step.error = shortened(error)
        return measure(step, self._model, self.parameters)

    def _recompute(self, step: Step, loss_scale: float) -> Gradients:
        step.buffers.restore()
        return self._compute_gradients(step, loss_scale)

    def _avoid_overflow(self, step: Step, gradients: Gradients) -> Gradients:
        """Halve the loss scale until the gradients fit fp16.

        If the step fails at the lowest scale too, the fault is not overflow. A gradient clamp hides
        infinities, so the infinities that it has clamped count as overflow as well.
        """
        scale = self._loss_scale
        is_clean = gradients.is_finite and not gradients.clamped_infinities
        if is_clean or not gradients.forward_is_finite or scale.value <= scale.floor:
            return gradients
        at_floor = self._recompute(step, scale.floor)
        if not at_floor.is_finite:
            step.loss_scale = scale.value  # the doctor starts from the step as it first ran
            return at_floor

        def overflowed(attempt: Gradients) -> bool:
            return not attempt.is_finite or attempt.clamped_infinities > at_floor.clamped_infinities

        if not overflowed(gradients):
            return self._recompute(step, scale.value)
        while overflowed(gradients) and scale.value > scale.floor:
            scale.lower()
            step.overflows += 1
            gradients = self._recompute(step, scale.value)
        return gradients

    def _judge(self, step: Step, gradients: Gradients) -> tuple[Verdict, Gradients]:
        """Return the verdict and the step's gradients, which are new if the step was healed."""
        report, blow_up, healed = None, None, []
        if fault := describe_fault(gradients, step, self._model):
            report, blow_up = self._diagnose(step, gradients)
        elif gradients.loss is not None and not self._has_checked:
            self._has_checked = True
            report = self._incidents.check_first_batch(step, self.parameters)
        if report and self.policy.heals(report.cure, blow_up):
            self._incidents.heal(step.number, healed := report.cure)
            gradients = self._avoid_overflow(step, self._recompute(step, self._loss_scale.value))
            fault = describe_fault(gradients, step, self._model)
        if not fault:
            blow_up = self._watch(step, gradients) or blow_up

        names_samples = any(loss.ids for loss in step.losses)
        verdict = self.policy.decide(
            step.number,
            gradients.loss,
            gradients.norm,
            fault=fault,
            update_is_safe=self.parameters.update_is_safe(),
            has_cure=bool(report and report.cure and not healed),
            blow_up=blow_up,
            worst_sample=gradients.samples.worst[1] if names_samples else None,
        )
        verdict.report, verdict.healed, verdict.overflows = report, healed, step.overflows
        _name_samples(verdict, gradients)
        if not verdict.updated or verdict.kind is StepKind.SPIKE:  # statistics have no bound
            step.buffers.restore()
        return verdict, gradients

    def _diagnose(self, step: Step, gradients: Gradients) -> tuple[Report | None, BlowUp | None]:
        """Return the doctor's report, and the blow-up behind the bad step, if there is one."""
        blow_up = self._watch(step, gradients)
        report = self._incidents.diagnose(
            step, lambda: self._recompute(step, step.loss_scale).is_finite, blow_up
        )
        return report, None if report and report.is_of_the_batch else blow_up

    def _watch(self, step: Step, gradients: Gradients) -> BlowUp | None:
        norms, rates = gradients.weight_norms, self.parameters.rates(step.peak_lr)
        return self.policy.watch(step.number, gradients.loss, gradients.is_finite, norms, rates)

    def _count(self, verdict: Verdict) -> None:
        self.counters.count(verdict)
        self._steps = verdict.step


def upgraded_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in today's layout. A guard's state is also stored outside runs, by other libraries."""
    if (version := state.get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"This state has format version {version}, and StepGuard reads version "
            f"{FORMAT_VERSION}. Give it what guard.state_dict() returned, or upgrade."
        )
    state = copy.deepcopy({"has_checked": True, **state})
    policy = state["policy"] = {"blow_ups": {}} | state["policy"]
    policy["spikes"] = {"first_norm": None, "suspects": []} | policy["spikes"]
    return state


def raise_if_stopped(verdict: Verdict) -> None:
    if verdict.action is Action.STOP:
        advice = f" Stability(heal=True) would apply the cure: {shlex.join(verdict.cure)}"
        raise verdict.error(advice if verdict.cure else "")


def _name_samples(verdict: Verdict, gradients: Gradients) -> None:
    samples = gradients.samples
    verdict.samples, verdict.zeroed = samples.counted, samples.zeroed
    verdict.suspects = [samples.worst[1]] if verdict.kind is StepKind.SPIKE else samples.non_finite
    verdict.metrics = samples.means() | {"grad_norm": gradients.norm} if verdict.updated else {}
    verdict.clamped = gradients.clamped_by_module()
