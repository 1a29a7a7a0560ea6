"""The guard: forward, backward, verdict and update."""

import copy
import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from steadytrain._util.paths import local_path
from steadytrain.config.validation import validate
from steadytrain.distributed.wrapped_model import WrappedModel
from steadytrain.doctor.budget import DoctorConfig
from steadytrain.doctor.replay.case import LossFunction
from steadytrain.doctor.report import Report
from steadytrain.errors import InputError
from steadytrain.guard import arguments
from steadytrain.guard.blow_ups import BlowUp
from steadytrain.guard.gradients import GradientPass, Gradients, Optimizer, TrainedParameters
from steadytrain.guard.incidents import IncidentHandler
from steadytrain.guard.policy import Policy
from steadytrain.guard.scalar_loss import BatchCopier, ScalarLoss
from steadytrain.guard.step import Step, StepLoss
from steadytrain.guard.verdict import Action, StepCounters, StepKind, Verdict
from steadytrain.stability.buffers import BufferSnapshot
from steadytrain.stability.flags import Stability
from steadytrain.stability.precision import LossScale, LossScaleConfig, Precision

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
        self._parameters = TrainedParameters(
            self._model.module, self._optimizers, self._checks_whole_model
        )
        self._stability = self._model.apply_flags(stability)
        self.policy = Policy(self._stability)
        self.counters = StepCounters(self._stability, logs=self._model.ranks.is_main)
        self._incidents = IncidentHandler(self._model, precision, self._stability, budgets, folder)
        self._loss_scale = LossScale(scaling, enabled=precision == "fp16")
        self._pass = GradientPass(self._model, self._parameters, precision)
        self._copier, self._steps = BatchCopier(), 0
        self._has_checked = False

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
        factors = None if weights is None else arguments.shares(weights, len(batches))
        verdict = self.take(self.begin(self.scalar_loss(loss_fn), batches, factors))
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
        """This applies the stored cures to the model again."""
        check_version(state)
        state = copy.deepcopy(state)
        self._steps, self._has_checked = state["steps"], state.get("has_checked", True)
        self._loss_scale.load_state_dict(state["loss_scale"])
        self.policy.load_state_dict(state["policy"])
        self.counters.counts |= state["counts"]
        self._incidents.restore_cures(state["healed"])

    # The rest is for the trainer.

    def scalar_loss(self, loss_fn: LossFunction) -> ScalarLoss:
        arguments.check_loss_function(loss_fn)
        return ScalarLoss(loss_fn, self._model, self._parameters, self._copier)

    def begin(
        self, loss: StepLoss, micro_batches: list[Any], factors: list[float] | None = None
    ) -> Step:
        """Before the first forward pass."""
        self._model.follow_device(micro_batches)
        buffers = BufferSnapshot(self._model.module)
        step = Step(self._steps + 1, loss, micro_batches, buffers, factors)
        self._pass.prepare(step, self._loss_scale.value)
        return step

    def take(self, step: Step) -> Verdict:
        """The whole step. If it raises before the update, the step has not been taken."""
        loss_scale = self._loss_scale.state_dict()
        try:
            self._pass.run(step)
            verdict = self._decide(step, *self._without_overflow(step, self._pass.measure(step)))
        except BaseException:
            step.buffers.restore()
            self._loss_scale.load_state_dict(loss_scale)
            raise
        if verdict.updated:
            for optimizer in self._optimizers:
                optimizer.step()
        return verdict

    def dry_run(self, step: Step) -> None:
        """Forward and backward, for the memory that they use. Only the gradients change."""
        self._pass.run(step)
        step.buffers.restore()

    def note_rollback(self, earlier: Mapping[str, Any]) -> None:
        """`earlier` is the checkpoint's `state_dict`. Counts and cures are not undone."""
        self._steps = earlier["steps"]
        self._loss_scale.load_state_dict(earlier["loss_scale"])
        self.policy.note_rollback(earlier["policy"], self._steps)

    def _decide(self, step: Step, gradients: Gradients, overflows: int) -> Verdict:
        """After backward. If the verdict is to update, the gradients are ready for that."""
        report, blow_up, healed = None, None, []
        if fault := self._pass.describe_fault(gradients, step):
            report, blow_up = self._diagnose(step, gradients)
        elif gradients.loss is not None and not self._has_checked:
            self._has_checked = True
            report = self._incidents.check_first_batch(step, self._parameters)
        if report and self.policy.heals(report.cure, blow_up):
            healed = report.cure
            self._incidents.heal(step.number, healed)
            gradients = self._pass.again(step, self._loss_scale.value)
            gradients, overflows = self._without_overflow(step, gradients)
            fault = self._pass.describe_fault(gradients, step)
        if not fault:
            blow_up = self._watch(step, gradients) or blow_up
        verdict = self.policy.decide(
            step.number,
            gradients.loss,
            gradients.norm,
            fault=fault,
            update_is_safe=self._parameters.update_is_safe(),
            has_cure=bool(report and report.cure and not healed),
            blow_up=blow_up,
            worst_sample=gradients.samples.worst[1] if step.loss.names_samples else None,
        )
        if verdict.updated:
            max_norm = min(verdict.max_norm, self._stability.clip_norm or math.inf)
            verdict.clipped = self._prepare_update(gradients, max_norm)
        if not verdict.updated or verdict.kind is StepKind.SPIKE:  # statistics have no bound
            step.buffers.restore()
        verdict.report, verdict.healed, verdict.overflows = report, healed, overflows
        _name_samples(verdict, gradients)
        self.counters.count(verdict)
        self._steps = step.number
        return verdict

    def _diagnose(self, step: Step, gradients: Gradients) -> tuple[Report | None, BlowUp | None]:
        """Also gives the blow-up that a bad step is a symptom of, unless its samples explain it."""
        blow_up = self._watch(step, gradients)
        report = self._incidents.diagnose(
            step, lambda: self._pass.again(step, step.loss_scale).is_finite, blow_up
        )
        return report, None if report and report.is_of_the_batch else blow_up

    def _watch(self, step: Step, gradients: Gradients) -> BlowUp | None:
        norms, rates = gradients.weight_norms, self._parameters.rates()
        return self.policy.watch(step.number, gradients.loss, gradients.is_finite, norms, rates)

    def _prepare_update(self, gradients: Gradients, max_norm: float) -> bool:
        """Returns whether the gradients were clipped."""
        self._loss_scale.count_good_step()
        return gradients.unscale_and_clip(max_norm)

    def _without_overflow(self, step: Step, gradients: Gradients) -> tuple[Gradients, int]:
        """Halve the loss scale until the gradients fit fp16, and count the halvings.

        Only trouble that a pass at the lowest scale does not have is overflow. A clamp turns
        overflow into finite values, so the infinities that it met are held to the same test.
        """
        scale = self._loss_scale
        is_clean = gradients.is_finite and not gradients.clamped_infinities
        if is_clean or not gradients.forward_is_finite or scale.value <= scale.floor:
            return gradients, 0
        at_floor = self._pass.again(step, scale.floor)
        if not at_floor.is_finite:
            step.loss_scale = scale.value  # the doctor starts from the step as it first ran
            return at_floor, 0

        def overflowed(attempt: Gradients) -> bool:
            return not attempt.is_finite or attempt.clamped_infinities > at_floor.clamped_infinities

        if not overflowed(gradients):
            return self._pass.again(step, scale.value), 0
        halvings = 0
        while overflowed(gradients) and scale.value > scale.floor:
            scale.lower()
            gradients, halvings = self._pass.again(step, scale.value), halvings + 1
        return gradients, halvings


def check_version(state: Mapping[str, Any]) -> None:
    if (version := state.get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"This state has format version {version}, and StepGuard reads version "
            f"{FORMAT_VERSION}. Give it what guard.state_dict() returned, or upgrade."
        )


def raise_if_stopped(verdict: Verdict) -> None:
    if verdict.action is Action.STOP:
        advice = f" Stability(heal=True) would apply the cure: {shlex.join(verdict.cure)}"
        raise verdict.error(advice if verdict.cure else "")


def _name_samples(verdict: Verdict, gradients: Gradients) -> None:
    samples = gradients.samples
    verdict.samples, verdict.zeroed = samples.counted, samples.zeroed
    verdict.suspects = [samples.worst[1]] if verdict.kind is StepKind.SPIKE else samples.non_finite
    verdict.metrics = {name: value for name, value in samples.means().items() if name != "loss"}
    verdict.clamped = gradients.clamped_by_module()
