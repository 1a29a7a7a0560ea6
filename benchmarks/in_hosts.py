"""The guard in Accelerate, Lightning and the transformers Trainer: its cost, and a real cure."""

import copy
import random
import statistics
import tempfile
import time
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn

from guard_cost import Task, convnet, llama, mlp
from hosts import HOSTS, Ending, Job
from sentences import FLAN_T5, draw_batch
from steadytrain import Stability
from steadytrain.distributed.cpu_tuning import keep_freed_memory
from steadytrain.stability.precision import Precision, autocast, fast_matmuls
from timing import WARM_UP, run_chosen

ROUNDS, TIMED_STEPS = 15, 12
T5_STEPS, HELD_OUT_BATCHES = 100, 20
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class WithLoss(nn.Module):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model, self._loss_fn = copy.deepcopy(task[0]), task[1]

    def forward(self, batch: Any) -> dict[str, Tensor]:
        return {"loss": self._loss_fn(self.model, batch)}


def train(host: str, model: nn.Module, batches: list[Any], **settings: Any) -> Ending:
    """The batches are ready-made, so that loading does not dilute a ratio."""
    with tempfile.TemporaryDirectory() as folder:
        job = Job(model, batches, Path(folder), 1, collate=lambda rows: rows[0], **settings)
        torch.manual_seed(0)
        return HOSTS[host](job)


def step_seconds(host: str, task: Task, batches: list[Any], **settings: Any) -> float:
    ends: list[float] = []

    def note_time() -> None:
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        ends.append(time.perf_counter())

    ending = train(host, WithLoss(task), batches, after_step=note_time, lr=1e-5, **settings)
    assert not (ending.guard and ending.guard.counts["skipped_steps"])
    return statistics.median(after - before for before, after in pairwise(ends[WARM_UP - 1 :]))


def print_cost() -> None:
    """Short guarded and unguarded runs take turns, so that a busy moment weighs on both."""
    keep_freed_memory()
    for precision in ("fp32", "bf16"):
        for make in (mlp, convnet, llama):
            task = make(4 if DEVICE.type == "cuda" else 1)
            batches = [{"batch": task[2]()} for _ in range(WARM_UP + TIMED_STEPS)]
            for host in HOSTS:
                times: dict[bool, list[float]] = {True: [], False: []}
                for number in range(ROUNDS):
                    for guarded in (True, False)[:: 1 if number % 2 else -1]:
                        settings = {"precision": precision, "guarded": guarded, "fused": True}
                        times[guarded].append(step_seconds(host, task, batches, **settings))
                ratios = [a / b for a, b in zip(times[True], times[False], strict=True)]
                low, median, high = statistics.quantiles(ratios)
                print(
                    f"{precision} {make.__name__:8} {host:13} {median:.3f}x (quartiles {low:.2f}-"
                    f"{high:.2f}) of {1000 * statistics.median(times[False]):.1f} ms",
                    flush=True,
                )


def t5_with_lora(dtype: torch.dtype) -> nn.Module:
    model = transformers.T5ForConditionalGeneration.from_pretrained(FLAN_T5, dtype=dtype)
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", lora_alpha=16))


@torch.no_grad()
def held_out_loss(model: nn.Module, batches: list[Any], precision: Precision) -> float:
    model.eval().to(DEVICE)
    with autocast(DEVICE, precision):
        losses = (model(**{k: v.to(DEVICE) for k, v in b.items()}).loss for b in batches)
        return statistics.fmean(loss.item() for loss in losses)


def print_t5() -> None:
    """Real flan-t5-small with LoRA: in fp32, and with fp16 weights unguarded and under heal."""
    tokenizer, draw = transformers.AutoTokenizer.from_pretrained(FLAN_T5), random.Random(0)
    batches = [dict(draw_batch(tokenizer, draw)) for _ in range(2 * T5_STEPS)]
    held_out = [draw_batch(tokenizer, draw) for _ in range(HELD_OUT_BATCHES)]
    print(f"Before training: {held_out_loss(t5_with_lora(torch.float32), held_out, 'fp32'):.4f}")
    runs: list[tuple[str, torch.dtype, Precision, bool]] = [
        ("fp32", torch.float32, "fp32", False),
        ("fp16 mixed, unguarded", torch.float16, "fp16", False),
        ("fp16 mixed, heal", torch.float16, "fp16", True),
    ]
    for host in HOSTS:
        for name, dtype, precision, guarded in runs:
            model, started = t5_with_lora(dtype), time.perf_counter()
            settings = {"precision": precision, "guarded": guarded, "accumulate": 2, "lr": 3e-3}
            with fast_matmuls(DEVICE, "fp16") if dtype == torch.float16 else nullcontext():
                ending = train(host, model, batches, stability=Stability(heal=True), **settings)
                loss = held_out_loss(model, held_out, precision)
            updates = max((int(s["step"]) for s in ending.optimizer.state.values()), default=0)
            print(
                f"{host}, {name}: loss {loss:.4f} after {updates} of {T5_STEPS} updates, "
                f"{time.perf_counter() - started:.0f} s",
                *([ending.guard.counts, ending.guard.cures] if guarded else []),
                flush=True,
            )


if __name__ == "__main__":
    run_chosen({"cost": print_cost, "t5": print_t5}, __doc__)
