"""The step guard in an Accelerate script."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from steadytrain.errors import InputError, import_extra
from steadytrain.guard import arguments
from steadytrain.guard.scalar_loss import checked_loss
from steadytrain.guard.step import has_graph
from steadytrain.guard.step_guard import StepGuard
from steadytrain.guard.verdict import Action, StepKind, Verdict
from steadytrain.integrations.host_guard import HostGuard, Rerun, host_updates
from steadytrain.stability.flags import Stability

import_extra("accelerate", "accelerate", __name__)

from steadytrain.integrations import accelerator as setup  # noqa: E402
from steadytrain.integrations.hosts import check_optimizer  # noqa: E402

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__ = ["step_guard"]

_STEPS_BETWEEN_LOGS = 50


def step_guard(
    accelerator: "Accelerator",
    model: nn.Module,
    optimizer: Any,
    stability: Stability | None = None,
    incidents: Path | str | None = None,
    *,
    doctor: Mapping[str, Any] | None = None,
) -> StepGuard:
    """A guard whose `step(loss_fn, batch)` replaces forward, backward, clipping and the update.

    Give it what `accelerator.prepare` returned, and build it before `accelerator.load_state`.
    Without `stability` it leaves every finite step as it is.
    """
    return _AccelerateGuard(accelerator, model, optimizer, stability, incidents, doctor)


class _AccelerateGuard(HostGuard):
    def __init__(
        self,
        accelerator: "Accelerator",
        model: nn.Module,
        optimizer: Any,
        stability: Stability | None,
        incidents: Path | str | None,
        doctor: Mapping[str, Any] | None,
    ) -> None:
        setup.check_accelerator(accelerator)
        arguments.check(model, "fp32", stability)
        optimizers = arguments.optimizers(optimizer)
        for each in optimizers:
            check_optimizer(each)
        _check_prepared(accelerator, model, optimizers)
        setup.put_flags_inside_autocast(model)
        super().__init__(model, optimizers, accelerator.scaler, stability, incidents, doctor)
        self._accelerator = accelerator
        # Numbered as Accelerate numbers the optimizers' files.
        self._number = accelerator._optimizers.index(optimizers[0])
        self._name = f"guard_{self._number}" if self._number else "guard"
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)

    def step(self, loss_fn: Callable[[Any, Any], Tensor], batch: Any) -> Verdict:
        """One micro-batch. The step is checked and taken when Accelerate syncs gradients."""
        is_last = self._is_last_micro_batch()
        loss = self._run(loss_fn, batch, 1.0, is_last)
        if is_last:
            return self._update()
        return Verdict(self._steps + 1, StepKind.UNFINISHED, Action.ACCUMULATE, loss.item())

    def accumulate(
        self,
        loss_fn: Callable[[Any, Any], Tensor],
        micro_batches: Iterable[Any],
        weights: Iterable[float] | None = None,
    ) -> Verdict:
        """A whole step, whatever Accelerate's own accumulation is set to."""
        batches = arguments.micro_batches(micro_batches)
        shares = arguments.shares(weights, len(batches))
        divisor = self._accelerator.gradient_accumulation_steps
        self.drop_step()
        for number, (batch, share) in enumerate(zip(batches, shares, strict=True), 1):
            self._run(loss_fn, batch, share * divisor, is_last=number == len(batches))
        self._accelerator.sync_gradients = True
        return self._update()

    def _is_last_micro_batch(self) -> bool:
        accelerator, state = self._accelerator, self._accelerator.gradient_state
        # `accelerator.accumulate` counts micro-batches. Outside it, the guard has to.
        if accelerator.step == 0 and state.num_steps > 1:
            ends_epoch = state.sync_with_dataloader and state.end_of_dataloader
            accelerator.sync_gradients = ends_epoch or self.recorded + 1 >= state.num_steps
        return accelerator.sync_gradients

    def _run(
        self, loss_fn: Callable[[Any, Any], Tensor], batch: Any, weight: float, is_last: bool
    ) -> Tensor:
        arguments.check_loss_function(loss_fn)
        accelerator, model = self._accelerator, self._model.model

        def forward_and_backward(batch: Any) -> Tensor:
            keeps_graph = has_graph(batch)
            loss = checked_loss(loss_fn, model, batch, self.parameters)
            accelerator.backward(loss if weight == 1 else loss * weight, retain_graph=keeps_graph)
            return loss

        if not self.recorded:
            self.drop_step()  # one whose first micro-batch raised
            self.parameters.zero_grad()
        factor = weight / accelerator.gradient_accumulation_steps
        rerun = Rerun(partial(loss_fn, model), forward_and_backward, factor)
        syncs = is_last or accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        with self._model.accumulating(syncs):
            loss = self.record(batch, partial(forward_and_backward, batch), rerun)
        assert loss is not None
        return loss

    def _update(self) -> Verdict:
        verdict = self.finish_step()
        for optimizer in self._optimizers:
            setup.mark_skipped(optimizer, not host_updates(verdict))
            if host_updates(verdict):
                optimizer.step()
        self.parameters.zero_grad()
        if not verdict.is_usual or verdict.step % _STEPS_BETWEEN_LOGS == 1:
            self._log(verdict.step)
        return verdict

    def _log(self, step: int) -> None:
        counts = self.logged_counts(self._name)
        for tracker in self._accelerator.trackers if self._accelerator.is_main_process else ():
            if tracker.name == "wandb":  # it would drop the script's own rows for earlier steps
                tracker.log(counts, commit=False)
            else:
                tracker.log(counts, step=step)

    def _save(self, models: Any, weights: Any, folder: str) -> None:
        accelerator = self._accelerator
        self.restore_spoiled_buffers()  # `weights` shares their memory
        on_each_node = accelerator.project_configuration.save_on_each_node
        if accelerator.is_local_main_process if on_each_node else accelerator.is_main_process:
            self.save(self._file(folder))

    def _load(self, models: Any, folder: str) -> None:
        self.drop_step()
        if self._file(folder).exists():  # a run may have begun without the guard
            self.load(self._file(folder))

    def _file(self, folder: str) -> Path:
        return Path(folder, f"step_{self._name}.json")


def _check_prepared(accelerator: "Accelerator", model: nn.Module, optimizers: list[Any]) -> None:
    if not all(optimizer in accelerator._optimizers for optimizer in optimizers):
        raise InputError("Give step_guard the optimizer that accelerator.prepare returned.")
    has_ddp = any(isinstance(m, nn.parallel.DistributedDataParallel) for m in model.modules())
    if accelerator.num_processes > 1 and not has_ddp:
        raise InputError(
            "Give step_guard the model that accelerator.prepare returned, without unwrapping it, "
            "or the processes could not agree on a step."
        )
