"""The flags and the doctor on other people's models: their cost in time and memory, and a cure."""

import itertools
import random
import resource
import subprocess
import sys
from functools import partial
from typing import Any

import diffusers
import peft
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

import steadytrain
from benchmarks.overhead.sentences import FLAN_T5, draw_batch
from benchmarks.timing import WARM_UP, ratio, run_chosen
from steadytrain.stability.precision import Precision, autocast, fast_matmuls

CPU = torch.device("cpu")
FLAGS = [f"stability.fp32_{part}=true" for part in ("residual", "modulation", "norm")]
LOSS_SCALE = 1024.0
STEPS, UNSEEN_BATCHES = 60, 50


def step(model: nn.Module, loss_fn: Any, batch: Any, precision: Precision) -> bool:
    """As in a user's own loop. Whether the loss and the gradients are finite."""
    model.zero_grad()
    with fast_matmuls(CPU, precision):
        with autocast(CPU, precision):
            loss = loss_fn(model, batch)
        (loss.float() * LOSS_SCALE).backward()
    gradients = (p.grad for p in model.parameters() if p.grad is not None)
    return bool(loss.isfinite()) and all(gradient.isfinite().all() for gradient in gradients)


def with_lora(model: Any, dtype: torch.dtype, targets: list[str]) -> Any:
    nn.Module.to(model, dtype)
    peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules=targets), model)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = 0.01 * torch.randn(parameter.shape)
    return model.train()


def cosmos(width: int, depth: int) -> Any:
    return diffusers.CosmosTransformer3DModel(
        *(4, 4, width // 64, 64, depth),
        text_embed_dim=width,
        concat_padding_mask=False,
        extra_pos_embed_type=None,
    )


def cosmos_batch(width: int, count: int, side: int) -> dict[str, Tensor]:
    return {
        "hidden_states": torch.randn(count, 4, 1, side, side),
        "timestep": torch.rand(count),
        "encoder_hidden_states": torch.randn(count, 32, width),
    }


def flux() -> Any:
    return diffusers.FluxTransformer2DModel(1, 16, 16, 2, 2, 64, 8, 512, 64, False, (16, 24, 24))


def flux_batch() -> dict[str, Tensor]:
    return cosmos_batch(512, 2, 1) | {
        "hidden_states": torch.randn(2, 256, 16),
        "pooled_projections": torch.randn(2, 64),
        "img_ids": torch.rand(256, 3),
        "txt_ids": torch.zeros(32, 3),
    }


def denoising_loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return functional.mse_loss(model(**batch)[0].float(), batch["hidden_states"])


def print_times() -> None:
    """Of a healthy bf16 step, with four blocks and 2 x 256 image tokens."""
    families = {
        "Cosmos, width 512": (lambda: cosmos(512, 4), cosmos_batch(512, 2, 32)),
        "Cosmos, width 1024": (lambda: cosmos(1024, 4), cosmos_batch(1024, 2, 32)),
        "Flux, width 512": (flux, flux_batch()),
    }
    for (name, (build, batch)), has_lora in itertools.product(families.items(), (True, False)):
        off, on = (
            with_lora(build(), torch.bfloat16, ["to_q", "to_v"]) if has_lora else build()
            for _ in range(2)
        )
        steadytrain.stabilize(on, FLAGS)
        works = [lambda batch, m=m: step(m, denoising_loss, batch, "bf16") for m in (on, off)]
        cost = ratio(works[0], works[1], [batch] * (WARM_UP + STEPS))  # type: ignore[list-item]
        with autocast(CPU, "bf16"):
            breaks = torch._dynamo.explain(on)(**batch).graph_break_count
        weights = "bf16 weights, LoRA" if has_lora else "fp32 weights, all trained"
        print(f"{name:19} {weights:26} {cost}, {breaks} graph breaks", flush=True)


def peak_of(job: str, side: int, checkpoints: bool) -> None:
    """In a process of its own. The base is built in fp16, so that it sets no higher peak."""
    torch.set_default_dtype(torch.float16)
    model = cosmos(1024, 28)
    torch.set_default_dtype(torch.float32)
    for block in model.transformer_blocks[:2]:
        block.ff.net[2].bias = nn.Parameter(functional.pad(torch.tensor([2e3]), (0, 1023)))
        block.norm3.linear_2.bias = nn.Parameter(functional.pad(torch.tensor([50.0]), (2048, 1023)))
    model, batch = with_lora(model, torch.float16, ["to_q", "to_v"]), cosmos_batch(1024, 1, side)
    if checkpoints:
        model.enable_gradient_checkpointing()
    if job == "step":
        outcome = f"base of {sum(p.nbytes for p in model.parameters()) / 1e9:.2f} GB"
        assert not step(model, denoising_loss, batch, "fp16")
    else:
        report = steadytrain.diagnose(model, denoising_loss, batch, "fp16", loss_scale=LOSS_SCALE)
        outcome = f"{report.cure} in {report.replays} replays"
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000, outcome)


def print_memory() -> None:
    for side, checkpoints in [(32, False), (32, True)]:
        found = []
        for job in ("step", "diagnosis"):
            code = f"import other_models; other_models.peak_of({job!r}, {side}, {checkpoints})"
            done = subprocess.run(
                [sys.executable, "-c", code], cwd=sys.path[0], stdout=subprocess.PIPE, check=True
            )
            found.append(done.stdout.decode().strip().split(" ", 1))
        (of_step, base), (of_diagnosis, cure) = found
        print(
            f"{side**2 // 4} tokens, checkpointing {checkpoints}, {base}: {of_diagnosis} MB over "
            f"{of_step} MB, {int(of_diagnosis) / int(of_step):.2f}x; {cure}",
            flush=True,
        )


def print_t5() -> None:
    """Real flan-t5-small in fp16: a cure from one batch, then updates on batches not seen."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(FLAN_T5)
    new_batch = partial(draw_batch, tokenizer, random.Random(0))

    def loss_fn(model: nn.Module, batch: Any) -> Tensor:
        return model(**batch).loss

    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration.from_pretrained(FLAN_T5, dtype=torch.float16)
    model = with_lora(model, torch.float16, ["q", "v"])
    unseen = [new_batch() for _ in range(UNSEEN_BATCHES)]
    print("Not finite, uncured:", sum(not step(model, loss_fn, b, "fp16") for b in unseen))
    reports = (
        steadytrain.diagnose(model, loss_fn, new_batch(), "fp16", loss_scale=LOSS_SCALE)
        for _ in range(UNSEEN_BATCHES)
    )
    print(report := next(report for report in reports if report.cause))
    steadytrain.stabilize(model, report.cure)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
    failures = 0
    for batch in unseen:
        if step(model, loss_fn, batch, "fp16"):
            optimizer.step()
        else:
            failures += 1
    print(f"Not finite, cured: {failures} of {len(unseen)}")


if __name__ == "__main__":
    run_chosen({"time": print_times, "memory": print_memory, "t5": print_t5}, __doc__)
