"""What the guards, CPU fp16 and a diagnosis cost on the shipped recipes, in ordinary steps."""

import gc
import itertools
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.timing import RECIPES, WARM_UP, Setup, Work, ratio, run_chosen, seconds
from steadytrain import Losses, StepKind
from steadytrain.data import Batch
from steadytrain.doctor.budget import MAX_REPLAYS
from steadytrain.doctor.diagnosis import Diagnosis
from steadytrain.doctor.probes.headroom import HeadroomWatch
from steadytrain.training.step import RecipeLoss

STEPS = 300
FP16 = ("trainer.precision=fp16", "stability=none", "doctor.enabled=false")


def bare_loop(setup: Setup) -> Work:
    """No clipping, no check, and no read of the loss."""
    optimizers = setup.recipe.config.optim.build(setup.model)

    def step(micro_batches: list[Batch]) -> None:
        setup.model.zero_grad()
        setup.recipe.losses(setup.model, micro_batches[0]).values.mean().backward()
        for optimizer in optimizers:
            optimizer.step()

    return step


def watch(setup: Setup, micro_batches: list[Batch]) -> None:
    forward = partial(setup.recipe.losses, setup.model, micro_batches[0])
    HeadroomWatch(setup.model).measure(forward, 1)


def nan_input(setup: Setup, batch: Batch) -> None:
    next(iter(batch.tensors.values()))[len(batch) // 3].view(-1)[0] = torch.nan


def unalignable(setup: Setup, batch: Batch) -> None:
    batch["frames"][len(batch) // 3] = 0


def overflowing_layer(setup: Setup, batch: Batch) -> None:
    setup.model.get_parameter("blocks.0.attention.out.bias").data[::2] = 70_000


def overflowing_gate(setup: Setup, batch: Batch) -> None:
    setup.model.get_parameter("blocks.0.modulation.project.bias").data.view(6, -1)[5] = 100_000


def infinite_gradient(setup: Setup, batch: Batch) -> None:
    """For one sample, which only bisection can find."""
    marked, losses = batch.ids[len(batch) // 3], setup.recipe.losses

    def spoiled_losses(model: nn.Module, part: Batch) -> Losses:
        rows = torch.tensor([name == marked for name in part.ids], device=setup.device)

        def spoil(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            x = inputs[0].clone()
            x.register_hook(lambda gradient: gradient.masked_fill(rows[:, None, None], torch.inf))
            return x, *inputs[1:]

        with model.get_submodule("blocks.0").register_forward_pre_hook(spoil):
            return losses(model, part)

    setup.recipe.losses = spoiled_losses  # type: ignore[method-assign, assignment]


FAULTS: list[tuple[str, Callable[[Setup, Batch], None], tuple[str, ...]]] = [
    *((name, nan_input, ()) for name in RECIPES),
    *((name, infinite_gradient, ()) for name in RECIPES),
    *((name, overflowing_layer, FP16) for name in RECIPES),
    ("asr_ctc", unalignable, ("stability=none",)),
    ("dit", overflowing_gate, FP16),
]


def diagnosis_cost(setup: Setup, batch: list[Batch], healthy: Setup) -> str:
    usual = healthy.batches(10)
    ordinary = statistics.median([seconds(healthy.step, each) for each in usual][WARM_UP:])
    loss = RecipeLoss(setup.recipe)
    step = setup.stepper.prepare(batch, 1)
    step.loss_scale = setup.stepper.guard.loss_scale
    case = loss.case(step, setup.model, setup.recipe.config.trainer.precision)
    diagnosis = Diagnosis(case, MAX_REPLAYS)
    reports = []
    cost = seconds(lambda: reports.append(diagnosis.report_failure())) / ordinary
    return f"{cost:.1f} steps, {reports[0].replays} replays: {reports[0].cause} {reports[0].cure}"


def print_overheads() -> None:
    for name in RECIPES:
        guarded, checked, bare = (
            Setup(name, "ema.decay=null", f"stability={preset}")
            for preset in ("default", "debug", "default")
        )
        half, batches = Setup(name, "ema.decay=null", "trainer.precision=fp16"), bare.batches(STEPS)
        comparisons: dict[str, tuple[Work, Work]] = {
            "default guards / bare loop": (guarded.step, bare_loop(bare)),
            "inf_check=warn / bare loop": (checked.step, bare_loop(bare)),
            "headroom measurement / step": (partial(watch, guarded), guarded.step),
            "fp16 step / fp32 step": (half.step, guarded.step),
        }
        for title, (measured, baseline) in comparisons.items():
            print(f"{name:8} {title:28} {ratio(measured, baseline, batches)}", flush=True)


def print_diagnoses() -> None:
    for name, spoil, overrides in FAULTS:
        setup = Setup(name, *overrides)
        batch = setup.batches(1)[0]
        for _ in range(WARM_UP):  # a new DiT's gates are zero, and would hide the fault
            setup.step(batch)
        spoil(setup, batch[0])
        cost = diagnosis_cost(setup, batch, Setup(name, *overrides))
        print(f"{name:8} {spoil.__name__:18} {cost}", flush=True)
    for name, optimizer, rate in itertools.product(RECIPES, ("adamw", "muon"), (0.1, 0.3, 3)):
        setup = Setup(name, *FP16, f"optim={optimizer}", f"optim.lr={rate}", "optim.weight_decay=0")
        bad = (
            batch
            for batch in setup.batches(60)
            if setup.stepper.step(batch, 1).kind is StepKind.NON_FINITE
        )
        healthy = Setup(name, *FP16, f"optim={optimizer}")
        cost = next((diagnosis_cost(setup, batch, healthy) for batch in bad), "no bad step")
        print(f"{name:8} {optimizer} at {rate:<9} {cost}", flush=True)


def first_step_seconds(name: str, *overrides: str) -> float:
    gc.collect()  # the earlier models
    setup = Setup(name, *overrides)
    return seconds(setup.step, setup.batches(1)[0])


def print_first_batch() -> None:
    """It downloads wav2vec2-base, and takes about 10 minutes on 2 cores."""
    models = [("asr_ctc",), ("dit",), ("speech_dit",), ("asr_ctc", "model=wav2vec2")]
    for model, precision in itertools.product(models, ("fp32", "bf16", "fp16")):
        given = (*model, f"trainer.precision={precision}")
        setup = Setup(*given)
        batch = setup.batches(1)[0]
        ordinary = statistics.median([seconds(setup.step, batch) for _ in range(7)][2:])
        added = statistics.median(
            first_step_seconds(*given)
            - first_step_seconds(*given, "doctor.check_first_batch=false")
            for _ in range(3)
        )
        print(f"{' '.join(model):23} {precision} {added / ordinary:.1f} steps", flush=True)


if __name__ == "__main__":
    parts = {"overheads": print_overheads, "diagnoses": print_diagnoses}
    run_chosen(parts | {"first_batch": print_first_batch}, __doc__)
