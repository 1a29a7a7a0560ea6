"""A healthy step under `StepGuard`, over the same step in a plain PyTorch loop."""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.timing import WARM_UP, machine, ratio, seconds
from steadytrain import Stability, StepGuard
from steadytrain.distributed.cpu import tune_process
from steadytrain.stability.precision import Precision, autocast, fast_matmuls

Task = tuple[nn.Module, Callable[[Any, Any], Tensor], Callable[[], Any]]


def classify(model: nn.Module, batch: Any) -> Tensor:
    return functional.cross_entropy(model(batch[0]), batch[1])


def mlp(scale: int) -> Task:
    width = 512 * scale
    layers = [part for _ in range(4) for part in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(*layers), classify, lambda: _labelled(256 * scale**3, width)


def convnet(scale: int) -> Task:
    """With BatchNorm, whose buffers the guard has to copy and check."""
    width, layers = 32 * scale, list[nn.Module]()
    for inputs in (3, *[width] * 5):
        layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
    return model, classify, lambda: _labelled(16 * scale**2, 3, 32, 32)


def llama(scale: int) -> Task:
    """Its blocks and norms get the default flags' wrappers."""
    sizes: dict[str, Any] = {"hidden_size": 128 * scale, "intermediate_size": 384 * scale}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 4 * scale, "vocab_size": 1000}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))

    def loss(model: nn.Module, tokens: Tensor) -> Tensor:
        return model(tokens, labels=tokens).loss

    return model, loss, lambda: torch.randint(1000, (8 * scale, 128 * scale))


def _labelled(rows: int, *shape: int) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, *shape), torch.randint(10, (rows,))


def compare(task: Task, precision: Precision, stability: Stability, steps: int) -> str:
    """The plain loop clips if the guard does, and reads the loss, as loops that log do."""
    plain, loss_fn, draw = task
    guarded, device = copy.deepcopy(plain), torch.get_default_device()
    optimizers = [torch.optim.AdamW(m.parameters(), 1e-5, fused=True) for m in (plain, guarded)]
    scaler = torch.amp.GradScaler(device.type, 2.0**14, enabled=precision == "fp16")
    guard = StepGuard(guarded, optimizers[1], precision, stability)

    def plain_step(batch: Any) -> None:
        optimizers[0].zero_grad()
        with fast_matmuls(device, precision):  # as under the guard, on a CPU without half units
            with autocast(device, precision):
                loss = loss_fn(plain, batch)
            scaler.scale(loss).backward()
        if stability.clip_norm:
            scaler.unscale_(optimizers[0])
            nn.utils.clip_grad_norm_(plain.parameters(), stability.clip_norm)
        scaler.step(optimizers[0])
        scaler.update()
        loss.item()

    def guarded_step(batch: Any) -> None:
        assert guard.step(loss_fn, batch).updated

    batches = [draw() for _ in range(8)] * ((WARM_UP + steps) // 8 + 1)
    torch.set_default_device(None)  # it works by intercepting every call
    found = ratio(guarded_step, plain_step, batches)
    return f"{found} of {1000 * min(seconds(plain_step, b) for b in batches[:8]):.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--precision", choices=["fp32", "bf16", "fp16"], nargs="+", default=["fp32", "bf16"]
    )
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    device, scale = ("cuda", 4) if torch.cuda.is_available() else ("cpu", 1)
    print(machine())
    tune_process("fp32", False)  # for both loops: page faults would hide the difference in noise
    off = dict.fromkeys(["fp32_residual", "fp32_modulation", "fp32_norm", "zero_infinity"], False)
    settings: dict[str, Any] = {"flags on": {"clip_norm": 1, "spike_factor": 10}, "default": off}
    for precision in args.precision:
        for make in (mlp, convnet, llama):
            for name, flags in settings.items():
                torch.manual_seed(0)
                torch.set_default_device(device)
                found = compare(make(scale), precision, Stability(**flags), args.steps)
                print(f"{precision} {make.__name__:8} {name:12} {found}", flush=True)


if __name__ == "__main__":
    main()
