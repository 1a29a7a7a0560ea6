"""What this machine can do, and so what `auto` stands for."""

import os
import platform

import torch

from steadytrain.stability.precision import Precision, is_emulated

_MOST_WORKERS = 8
_TENSOR_CORES = (7, 0)  # the first compute capability that has them


def best_precision(device: torch.device) -> Precision:
    if has_bf16_units(device):
        return "bf16"
    is_gpu = device.type == "cuda"
    return (
        "fp16" if is_gpu and torch.cuda.get_device_capability(device) >= _TENSOR_CORES else "fp32"
    )


def has_bf16_units(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    # oneDNN accepts bf16 on any x86 CPU with AVX-512, but emulates it on the older ones.
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return not is_emulated(device, "bf16") and (not is_x86 or torch.cpu._is_avx512_bf16_supported())


def builds_matmul_kernels(device: torch.device, precision: Precision) -> bool:
    """A CPU's native bf16 matmuls go through oneDNN, which builds a kernel for each shape."""
    return device.type == "cpu" and precision == "bf16" and not is_emulated(device, precision)


def best_workers(device: torch.device) -> int:
    """On a CPU, the step itself uses every core."""
    if device.type == "cpu":
        return 0
    on_node, neighbours = os.cpu_count() or 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else on_node
    # torchrun's processes share the cores that they are allowed. Slurm's tasks may have their own.
    shared = allowed if "TORCHELASTIC_RUN_ID" in os.environ else on_node
    return min(max(min(allowed, shared // neighbours) - 1, 0), _MOST_WORKERS)
