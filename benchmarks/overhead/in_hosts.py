"""The guard in Accelerate, Lightning and the transformers Trainer: its cost, and a real cure."""

import copy
import itertools
import random
import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from benchmarks.overhead.guard import Task, convnet, llama, mlp
from benchmarks.overhead.sentences import FLAN_T5, draw_batch
from benchmarks.timing import WARM_UP, ratio, run_chosen, seconds
from hosts import HOSTS, Ending, Job
from steadytrain import Stability
from steadytrain.distributed.cpu import tune_process
from steadytrain.stability.precision import Precision, autocast, fast_matmuls

TIMED_STEPS = 200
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


def stepping(host: str, task: Task, batches: list[Any], **settings: Any) -> greenlet:
    """A host's loop that takes one step each time that it is switched to."""
    driver = getcurrent()
    # As each host does by default: only the transformers Trainer clips.
    settings |= {"clip": 1.0 if host == "transformers" else None, "lr": 1e-5, "fused": True}
    return greenlet(
        lambda: train(host, WithLoss(task), batches, after_step=driver.switch, **settings)
    )


def compare(host: str, task: Task, precision: Precision) -> str:
    """The two loops take turns step by step, which whole runs could not: they differ by 20%."""
    batches = [{"batch": task[2]()} for _ in range(8)] * (TIMED_STEPS // 4)
    guarded, plain = (
        stepping(host, task, batches, precision=precision, guarded=g) for g in (True, False)
    )
    found = ratio(
        lambda _: guarded.switch(), lambda _: plain.switch(), range(WARM_UP + TIMED_STEPS)
    )
    usual = statistics.median(seconds(plain.switch) for _ in range(20))
    guarded.throw()
    plain.throw()
    return f"{found} of {1000 * usual:.1f} ms"


def print_cost() -> None:
    tune_process("fp32", False)  # for both loops: page faults would hide the difference in noise
    precisions: list[Precision] = ["fp32", "bf16"]
    for precision, make, host in itertools.product(precisions, (mlp, convnet, llama), HOSTS):
        torch.manual_seed(0)
        found = compare(host, make(4 if DEVICE.type == "cuda" else 1), precision)
        print(f"{precision} {make.__name__:8} {host:13} {found}", flush=True)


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
