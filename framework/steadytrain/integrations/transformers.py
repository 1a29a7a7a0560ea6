"""The step guard in the `Trainer` of transformers, and in its subclasses."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from steadytrain.errors import InputError, import_extra
from steadytrain.guard.verdict import Verdict
from steadytrain.integrations.host_guard import HostGuard, Rerun, host_updates
from steadytrain.integrations.hosts import HostRuns
from steadytrain.stability.flags import Stability

import_extra("transformers", "transformers", __name__)
import_extra("accelerate", "transformers", __name__)

from transformers.trainer_callback import ExportableState, TrainerCallback  # noqa: E402
from transformers.utils import is_sagemaker_mp_enabled  # noqa: E402

from steadytrain.integrations import accelerator as setup  # noqa: E402
from steadytrain.integrations.dataset_indices import DatasetIndices  # noqa: E402
from steadytrain.integrations.hosts import USE_DDP, check_optimizer, refuse, wrapped  # noqa: E402

if TYPE_CHECKING:
    from transformers import Trainer

__all__ = ["guard_trainer"]


def guard_trainer(
    trainer: "Trainer",
    stability: Stability | None = None,
    incidents: Path | str | None = None,
    *,
    doctor: Mapping[str, Any] | None = None,
) -> "TrainerGuard":
    """From now on, `trainer.train` skips, diagnoses and heals its bad steps.

    Without `stability` it leaves every finite step as it is.
    Each kind of bad step is stored under `incidents`, if that is given. The result has the
    `counts`, the `cures` and the latest `verdict`.
    """
    _check(trainer)
    guard = TrainerGuard(trainer, stability, incidents, doctor)
    trainer.add_callback(guard)
    trainer.add_callback(StepGuardState())
    return guard


class StepGuardState(TrainerCallback, ExportableState):
    """Puts the guard's state in trainer_state.json, under this class's name.

    It stands apart from `TrainerGuard`, because a Trainer may rebuild it when it resumes.
    """

    runs: HostRuns | None = None

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {}, "guard": self.runs.state_dict() if self.runs else {}}


class TrainerGuard(TrainerCallback):
    def __init__(
        self,
        trainer: Any,
        stability: Stability | None,
        incidents: Path | str | None,
        doctor: Mapping[str, Any] | None,
    ) -> None:
        self._trainer = trainer
        self._runs, self._patches = HostRuns(stability, incidents, doctor), ExitStack()
        self._runs.use_model(trainer.model)
        setup.put_flags_inside_autocast(trainer.model)
        self._runs.apply_flags()
        self._indices = DatasetIndices()
        self._since_log = _LossesSinceLog()
        self.verdict: Verdict | None = None
        """That of the latest step."""

    @property
    def counts(self) -> dict[str, int]:
        return self._runs.counts

    @property
    def cures(self) -> list[dict[str, Any]]:
        return self._runs.cures

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, runs = self._trainer, self._runs
        self._patches.close()  # a run that raised had no `on_train_end`
        check_optimizer(trainer.optimizer)
        runs.use_model(trainer.model)
        stored = state.stateful_callbacks.setdefault(StepGuardState.__name__, {})
        if state.global_step and stored.get("guard"):
            runs.load_state_dict(stored["guard"])
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, StepGuardState):
                callback.runs = runs
        setup.put_flags_inside_autocast(trainer.model)
        parts = trainer.model_wrapped, trainer.optimizer, trainer.accelerator.scaler
        runs.start(*parts, state.global_step, checks_whole_model=True)
        self._since_log, self.verdict = _LossesSinceLog(), None
        # No callback event can skip an update, or knows the arguments of `training_step`.
        self._patches.enter_context(wrapped(trainer, "training_step", self._training_step))
        self._patches.enter_context(wrapped(trainer, "get_batch_samples", self._read))
        self._patches.enter_context(wrapped(trainer.optimizer, "step", self._update))
        self._patches.enter_context(wrapped(trainer, "log", self._log))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._patches.close()
        self._runs.finish()
        state.stateful_callbacks[StepGuardState.__name__]["guard"] = self._runs.state_dict()

    @property
    def _guard(self) -> HostGuard:
        assert self._runs.guard
        return self._runs.guard

    def _read(self, method: Callable[..., Any], batches: Any, *args: Any, **more: Any) -> Any:
        with self._indices.reading(batches) as noted:
            return method(noted, *args, **more)

    def _training_step(
        self, method: Callable[..., Tensor], model: nn.Module, inputs: Any, *args: Any, **more: Any
    ) -> Tensor:
        """`training_step` gives a share of the step's loss. The guard takes a mean of losses."""
        accelerator, count = (
            self._trainer.accelerator,
            self._trainer.current_gradient_accumulation_steps,
        )
        shares = []

        def forward_and_backward(inputs: Any) -> Tensor:
            shares.append(method(model, inputs, *args, **more))
            return shares[-1] * count

        def forward(inputs: Any) -> Tensor:
            try:
                with wrapped(accelerator, "backward", _stop_before_backward):
                    return method(model, inputs, *args, **more) * count
            except _ReachedBackward as reached:
                return reached.args[0] * count

        factor = 1 / (count * accelerator.gradient_accumulation_steps)
        self._guard.number_from(self._trainer.state.global_step)
        sources = [f"train_dataset[{index}]" for index in self._indices.of(inputs)]
        rerun = Rerun(forward, forward_and_backward, factor, sources)
        self._guard.record(inputs, lambda: forward_and_backward(inputs), rerun)
        if accelerator.sync_gradients:
            self.verdict = self._guard.finish_step()
            self._since_log.add(self.verdict)
        return shares[0]

    def _update(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        optimizer, scaler = self._trainer.optimizer, self._trainer.accelerator.scaler
        is_skipped = self.verdict is not None and not host_updates(self.verdict)
        setup.mark_skipped(optimizer, is_skipped)
        if not is_skipped:
            return step(*args, **kwargs)
        if scaler:  # clipping has unscaled the gradients, and it allows that once for each update
            scaler.update(scaler.get_scale())
        return None

    def _log(self, log: Callable[..., None], logs: dict[str, Any], *args: Any, **more: Any) -> None:
        if "loss" in logs and self.verdict:
            losses, self._since_log = self._since_log, _LossesSinceLog()
            if losses.differ_from_the_trainers:
                logs["loss"] = losses.total / losses.count if losses.count else math.nan
            if self.verdict.skipped and "grad_norm" in logs:  # its gradients had been cleared
                logs["grad_norm"] = self.verdict.grad_norm
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._guard.logged_counts())
        log(logs, *args, **more)


@dataclass
class _LossesSinceLog:
    """The Trainer counts a NaN as the mean so far, or as zero, and sees only first passes."""

    total: float = 0.0
    count: int = 0
    differ_from_the_trainers: bool = False

    def add(self, verdict: Verdict) -> None:
        if is_finite := math.isfinite(verdict.loss):
            self.total, self.count = self.total + verdict.loss, self.count + 1
        self.differ_from_the_trainers |= bool(verdict.healed) or not is_finite


class _ReachedBackward(BaseException):
    """Carries the loss out of `training_step`, for the doctor to differentiate."""


def _stop_before_backward(backward: object, loss: Tensor, **kwargs: Any) -> None:
    raise _ReachedBackward(loss)


def _check(trainer: Any) -> None:
    if not hasattr(trainer, "callback_handler"):
        raise InputError(
            f"guard_trainer takes a transformers Trainer, not a {type(trainer).__module__}."
            f"{type(trainer).__name__}. For Lightning's, use GuardCallback."
        )
    if any(isinstance(callback, TrainerGuard) for callback in trainer.callback_handler.callbacks):
        raise InputError("This Trainer is guarded already. Call guard_trainer once.")
    if trainer.is_deepspeed_enabled or trainer.args.deepspeed:
        refuse("DeepSpeed", USE_DDP)
    if trainer.is_fsdp_enabled or trainer.args.fsdp:
        refuse("FSDP", USE_DDP)
    if is_sagemaker_mp_enabled():
        refuse("SageMaker's model parallelism", USE_DDP)
    if trainer.args.n_gpu > 1:
        refuse(
            "DataParallel, which the Trainer uses when one process sees several GPUs",
            "Launch with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU.",
        )
    setup.check_accelerator(trainer.accelerator)
