"""The step guard as a Lightning callback."""

import copy
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from steadytrain.errors import import_extra
from steadytrain.guard.verdict import Verdict
from steadytrain.integrations.host_guard import HostGuard, Rerun, host_updates
from steadytrain.integrations.hosts import (
    USE_DDP,
    HostRuns,
    check_optimizer,
    refuse,
    refuse_classes,
    wrapped,
)
from steadytrain.stability.flags import Stability

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    # Lightning has two package names, and each one's Trainer takes only its own callbacks.
    _NAMES = [("lightning", "lightning.pytorch"), ("pytorch_lightning", "pytorch_lightning")]
    _FOUND = [module for top, module in _NAMES if importlib.util.find_spec(top)] or ["lightning"]
    _BASES = tuple(import_extra(name, "lightning", __name__).Callback for name in _FOUND)
    Callback = type("Callback", _BASES, {})

__all__ = ["GuardCallback"]

_STRATEGIES = {
    "DeepSpeedStrategy": "DeepSpeed",
    "FSDPStrategy": "FSDP",
    "ModelParallelStrategy": "ModelParallelStrategy",
    "XLAStrategy": "XLA",
    "SingleDeviceXLAStrategy": "XLA",
}
_PRECISIONS = {"TransformerEnginePrecision": "Transformer Engine's fp8"}


class GuardCallback(Callback):
    """Skips, diagnoses and heals the bad steps of `Trainer.fit`.

    Without `stability` it leaves every finite step as it is.
    Each kind of bad step is stored under `incidents`, if that is given.
    """

    def __init__(
        self,
        stability: Stability | None = None,
        incidents: Path | str | None = None,
        *,
        doctor: Mapping[str, Any] | None = None,
    ) -> None:
        self._runs = HostRuns(stability, incidents, doctor)
        self._optimizer: object = None
        self._patches = ExitStack()
        self.verdict: Verdict | None = None
        """That of the latest step."""

    @property
    def counts(self) -> dict[str, int]:
        return self._runs.counts

    @property
    def cures(self) -> list[dict[str, Any]]:
        return self._runs.cures

    def state_dict(self) -> dict[str, Any]:
        return self._runs.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._runs.load_state_dict(state_dict)

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        if stage == "fit":
            _check(trainer, pl_module)
        self._runs.use_model(pl_module)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        # No callback hook can skip an update, or knows the arguments of `training_step`.
        self._guard(trainer)
        self._patches.close()
        record, update = partial(self._record, trainer), partial(self._update, trainer)
        self._patches.enter_context(wrapped(trainer.strategy, "training_step", record))
        self._patches.enter_context(wrapped(trainer.strategy, "optimizer_step", update))

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._patches.close()
        self._runs.finish()
        self._optimizer = None

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        self.on_train_end(trainer, pl_module)

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._runs.guard:
            self._runs.guard.restore_spoiled_buffers()
        self._runs.apply_flags()

    on_test_start = on_predict_start = on_validation_start

    def on_save_checkpoint(
        self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]
    ) -> None:
        if self._runs.guard:
            self._runs.guard.restore_spoiled_buffers()  # `checkpoint` shares their memory

    def _guard(self, trainer: "Trainer") -> HostGuard:
        """Lightning's tuners replace the optimizer in the middle of a run."""
        optimizer, model = trainer.optimizers[0], trainer.strategy.model
        if self._runs.guard and optimizer is self._optimizer:
            return self._runs.guard
        assert model is not None
        check_optimizer(optimizer)
        self._optimizer, scaler = optimizer, getattr(trainer.precision_plugin, "scaler", None)
        return self._runs.start(model, optimizer, scaler, trainer.global_step)

    def _record(
        self, trainer: "Trainer", training_step: Callable[..., Any], batch: Any, *more: Any
    ) -> Any:
        guard, module = self._guard(trainer), trainer.lightning_module
        if trainer.fit_loop._skip_backward:  # the epoch in which SWA only measures BatchNorm
            with guard.outside_a_step():
                return training_step(batch, *more)
        divisor, attributes = trainer.accumulate_grad_batches, dict(vars(module))
        if trainer.fit_loop.epoch_loop.batch_idx % divisor == 0:  # where Lightning zeroes gradients
            guard.drop_step()
        guard.number_from(trainer.global_step)
        outputs = []

        def run() -> Tensor | None:
            outputs.append(training_step(batch, *more))
            return _loss_of(outputs[0])

        def again(batch: Any, with_backward: bool) -> Tensor:
            with _without_side_effects(module, attributes), torch.enable_grad():
                if (loss := _loss_of(training_step(batch, *more))) is None:
                    return torch.zeros((), device=module.device)
                if with_backward:
                    trainer.strategy.backward(loss / divisor, trainer.optimizers[0])
            return loss

        forward, both = partial(again, with_backward=False), partial(again, with_backward=True)
        guard.record(batch, run, Rerun(forward, both, 1 / divisor))
        return outputs[0]

    def _update(
        self,
        trainer: "Trainer",
        optimizer_step: Callable[..., Any],
        optimizer: Any,
        closure: Callable[[], Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """The closure, which runs the last micro-batch, comes before the optimizer is entered."""
        results, guard = [closure()], self._guard(trainer)
        if guard.recorded:
            self.verdict = guard.finish_step()
            _log(trainer, guard, self.verdict)
            if not host_updates(self.verdict):
                return results[0]
        guard.drop_step()

        def finished_closure() -> Any:
            if not results:
                name = type(optimizer).__name__
                refuse(f"{name}, which calls its closure twice", "Use another optimizer.")
            return results.pop()

        return optimizer_step(optimizer, finished_closure, *args, **kwargs)


def _check(trainer: Any, module: "LightningModule") -> None:
    if not module.automatic_optimization:
        refuse(
            "manual optimization (automatic_optimization = False)",
            "Use automatic optimization, or steadytrain.StepGuard in a loop of your own.",
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        refuse("training_step(dataloader_iter)", "Let training_step take a batch.")
    refuse_classes(trainer.strategy, _STRATEGIES, USE_DDP)
    refuse_classes(trainer.precision_plugin, _PRECISIONS, "Use bf16-mixed or 16-mixed.")
    if trainer.precision == "16-true":
        refuse("precision='16-true', whose weights are trained in fp16", "Use 16-mixed.")
    if sum(isinstance(callback, GuardCallback) for callback in trainer.callbacks) > 1:
        refuse("two GuardCallbacks in one Trainer", "Remove one.")


def _loss_of(output: Any) -> Tensor | None:
    """None also for an output that Lightning is about to refuse."""
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) else None


def _log(trainer: Any, guard: HostGuard, verdict: Verdict) -> None:
    """Not through `self.log`, which drops what happens between its logging steps."""
    interval = trainer.log_every_n_steps
    if verdict.is_usual and verdict.step > 1 and not (interval and verdict.step % interval == 0):
        return
    counts = guard.logged_counts()
    trainer.callback_metrics.update({key: torch.tensor(float(n)) for key, n in counts.items()})
    for logger in trainer.loggers:
        logger.log_metrics(dict(counts), step=trainer.global_step)


@contextmanager
def _without_side_effects(module: nn.Module, earlier: dict[str, Any]) -> Iterator[None]:
    """A second `training_step` meets the attributes that the first did, and changes copies."""
    metrics = [part for part in module.modules() if hasattr(type(part), "metric_state")]
    with ExitStack() as stack:
        for owner, attributes in [(module, earlier), *((m, dict(vars(m))) for m in metrics)]:
            stack.callback(vars(owner).update, dict(vars(owner)))
            for name, value in attributes.items():
                if not (name.startswith("_") or callable(value)):
                    vars(owner)[name] = _scratch_copy(value)
        stack.enter_context(wrapped(module, "log", lambda *args, **kwargs: None))
        yield


def _scratch_copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    return copy.copy(value) if isinstance(value, list | dict) else value
