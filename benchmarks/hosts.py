"""The same job in Accelerate, Lightning and the transformers Trainer, guarded or not."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, default_collate

import steadytrain
from steadytrain import Stability


@dataclass
class Job:
    model: nn.Module
    """Takes a batch as keywords, and gives a mapping with its `loss`."""
    rows: list[dict[str, Any]]
    """For one epoch, in order. With several ranks, they take turns with each batch."""
    folder: Path
    batch_size: int = 4
    accumulate: int = 1
    precision: str = "fp32"
    lr: float = 1e-2
    fused: bool = False
    clip: float | None = 1.0
    loss_scale: float = 2.0**16
    collate: Callable[[Any], Any] = default_collate
    guarded: bool = True
    stability: Stability | None = None
    epochs: int = 1
    resume: Path | None = None
    after_step: Callable[[], object] = lambda: None

    def optimizer(self) -> tuple[torch.optim.Optimizer, LambdaLR]:
        trained = [p for p in self.model.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(trained, self.lr, fused=self.fused)
        return optimizer, LambdaLR(optimizer, lambda step: 0.999**step)

    def guard_arguments(self) -> dict[str, Any]:
        return {"stability": self.stability, "incidents": self.folder / "incidents"}


@dataclass
class Ending:
    optimizer: Any
    scheduler: Any
    scaler: Any
    guard: Any
    checkpoint: Path
    logs: list[dict[str, Any]] = field(default_factory=list)
    """What the host's logger got."""


def in_accelerate(job: Job) -> Ending:
    from accelerate import Accelerator
    from accelerate.tracking import GeneralTracker

    logs: list[dict[str, Any]] = []

    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "list", False, logs

        def log(self, values: dict[str, Any], step: int) -> None:
            logs.append(values | {"step": step})

    with fresh_accelerate():
        accelerator = Accelerator(
            cpu=not torch.cuda.is_available(),
            mixed_precision={"fp32": "no"}.get(job.precision, job.precision),
            gradient_accumulation_steps=job.accumulate,
            log_with=Tracker(),
        )
        accelerator.init_trackers("job")
        _force_fp16(accelerator, job)
        loader = DataLoader(job.rows, job.batch_size, collate_fn=job.collate)  # type: ignore
        model, loader, optimizer, scheduler = accelerator.prepare(
            job.model, loader, *job.optimizer()
        )
        guard = None
        if job.guarded:
            step_guard = steadytrain.integrations.accelerate.step_guard
            guard = step_guard(accelerator, model, optimizer, **job.guard_arguments())
            if job.clip:
                guard.stability.clip_norm = job.clip
        if job.resume:
            accelerator.load_state(str(job.resume))
        model.train()
        for _ in range(job.epochs - bool(job.resume)):
            for batch in loader:
                with accelerator.accumulate(model):
                    if guard:
                        guard.step(_loss, batch)
                    else:
                        accelerator.backward(loss := _loss(model, batch))
                        if accelerator.sync_gradients and job.clip:
                            accelerator.clip_grad_norm_(model.parameters(), job.clip)
                        optimizer.step()
                        optimizer.zero_grad()
                        loss.item()  # as a script that logs does
                    scheduler.step()
                if accelerator.sync_gradients:
                    job.after_step()
        accelerator.save_state(str(checkpoint := job.folder / "checkpoint"))
        accelerator.wait_for_everyone()
    return Ending(optimizer, scheduler.scheduler, accelerator.scaler, guard, checkpoint, logs)


def in_lightning(job: Job) -> Ending:
    from lightning import pytorch as pl
    from lightning.pytorch.plugins import MixedPrecision

    logs: list[dict[str, Any]] = []
    optimizer, scheduler = job.optimizer()

    class Logger(pl.loggers.logger.DummyLogger):
        def log_metrics(self, metrics: Any, step: int | None = None) -> None:
            logs.append(metrics | {"step": step})

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = job.model.train()

        def training_step(self, batch: Any, batch_idx: int) -> Tensor:
            self.log("loss", loss := _loss(self.model, batch), batch_size=job.batch_size)
            return loss

        def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
            if (batch_idx + 1) % job.accumulate == 0:
                job.after_step()

        def configure_optimizers(self) -> Any:
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    device = "cuda" if torch.cuda.is_available() else "cpu"
    settings: dict[str, Any] = {"precision": "bf16-mixed" if job.precision == "bf16" else 32}
    scaler = torch.amp.GradScaler(device, job.loss_scale) if job.precision == "fp16" else None
    if scaler:  # asked for 16-mixed on a CPU, it would run bf16
        settings = {"plugins": [MixedPrecision("16-mixed", device, scaler)]}
    rank, size = _place()
    callback = steadytrain.integrations.lightning.GuardCallback
    guard = callback(**job.guard_arguments()) if job.guarded else None
    starts = range(rank * job.batch_size, len(job.rows), size * job.batch_size)
    batches = [range(start, min(start + job.batch_size, len(job.rows))) for start in starts]
    loader = DataLoader(job.rows, batch_sampler=batches, collate_fn=job.collate)  # type: ignore
    with quiet_lightning():
        trainer = pl.Trainer(
            accelerator=device,
            devices=size,
            strategy="ddp" if size > 1 else "auto",
            max_epochs=job.epochs,
            accumulate_grad_batches=job.accumulate,
            gradient_clip_val=job.clip,
            callbacks=[guard] if guard else [],
            logger=Logger(),
            use_distributed_sampler=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **settings,
        )
        trainer.fit(Module(), loader, ckpt_path=job.resume)
        trainer.save_checkpoint(checkpoint := job.folder / "last.ckpt")
    return Ending(optimizer, scheduler, scaler, guard, checkpoint, logs)


def in_transformers(job: Job, kind: Any = None, **settings: Any) -> Ending:
    """`kind` is a subclass of `Trainer`, and `settings` are more `TrainingArguments`."""
    import transformers

    class InOrder(kind or transformers.Trainer):  # type: ignore[misc]
        def _get_train_sampler(self, *args: Any) -> Any:
            return torch.utils.data.SequentialSampler(job.rows)

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            job.after_step()

    settings = {
        "per_device_train_batch_size": job.batch_size,
        "gradient_accumulation_steps": job.accumulate,
        "num_train_epochs": job.epochs,
        "max_grad_norm": job.clip or 0,
        "bf16": job.precision == "bf16",
        "fp16": job.precision == "fp16",
        "use_cpu": not torch.cuda.is_available(),
        "ddp_backend": "gloo" if _place()[1] > 1 else None,
        "logging_steps": 1,
        "disable_tqdm": True,
        "report_to": "none",
    } | settings
    with fresh_accelerate():
        arguments = transformers.Seq2SeqTrainingArguments(str(job.folder), **settings)
        optimizer, scheduler = job.optimizer()
        trainer = InOrder(
            job.model, arguments, job.collate, job.rows, optimizers=(optimizer, scheduler)
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(AfterStep())
        _force_fp16(trainer.accelerator, job)
        guard_trainer = steadytrain.integrations.transformers.guard_trainer
        guard = guard_trainer(trainer, **job.guard_arguments()) if job.guarded else None
        trainer.train(job.resume and str(job.resume))
        trainer.accelerator.wait_for_everyone()
    checkpoint, scaler = (
        job.folder / f"checkpoint-{trainer.state.global_step}",
        trainer.accelerator.scaler,
    )
    return Ending(optimizer, scheduler, scaler, guard, checkpoint, trainer.state.log_history)


HOSTS: dict[str, Callable[[Job], Ending]] = {
    "accelerate": in_accelerate,
    "lightning": in_lightning,
    "transformers": in_transformers,
}


@contextmanager
def fresh_accelerate() -> Iterator[None]:
    """It keeps its settings for the whole process, and refuses to change them."""
    from accelerate.state import AcceleratorState, GradientState

    try:
        yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


@contextmanager
def quiet_lightning() -> Iterator[None]:
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=".*lightning")
        yield


def _force_fp16(accelerator: Any, job: Job) -> None:
    """Asked for fp16 on a CPU, it would run fp32. These are the fields that it sets on a GPU."""
    if job.precision == "fp16":
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler(accelerator.device.type, job.loss_scale)


def _loss(model: Any, batch: Any) -> Tensor:
    return model(**batch)["loss"]


def _place() -> tuple[int, int]:
    is_distributed = distributed.is_initialized()
    return (distributed.get_rank(), distributed.get_world_size()) if is_distributed else (0, 1)
