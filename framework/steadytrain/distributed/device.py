"""Pick the device, refuse one that cannot do what is asked, and choose what `auto` stands for."""

import logging
import os
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Literal

import torch
from pydantic import PositiveFloat, field_validator

from steadytrain._util.seeding import random_state_kept
from steadytrain.config.section import Section
from steadytrain.errors import InputError
from steadytrain.stability.kernels import tf32
from steadytrain.stability.precision import Precision, is_emulated

log = logging.getLogger(__name__)

_MOST_WORKERS = 8
_TENSOR_CORES = (7, 0)  # the first compute capability that has them


class ParallelConfig(Section):
    precision: Literal[Precision, "auto"] = "fp32"
    """bf16 and fp16 are mixed precision: trainable weights stay fp32. They run on a CPU too. `auto`
    is bf16 where the hardware has units for it, else fp16 on tensor cores, else fp32."""
    tf32: bool = False
    """On CUDA, let fp32 matmuls and convolutions round their operands to TF32's 10-bit mantissa."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    compile: bool = False
    """Run each block through `torch.compile`. Resuming may then not be bit-exact."""
    activation_checkpointing: bool = False
    """Compute each block again in backward, to save memory."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """With several processes, `ddp` gives each one the whole training state, and `fsdp` shards it
    with FSDP2."""
    find_unused_parameters: bool = False
    """DDP needs this if a step can leave a parameter without a gradient."""
    timeout_minutes: PositiveFloat = 30.0
    """How long processes wait for each other. A diagnosis may take half of this time."""

    @property
    def chosen_precision(self) -> Precision:
        assert self.precision != "auto", "call Config.resolve_auto first"
        return self.precision

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", device):
            raise ValueError("write auto, cpu, cuda or cuda:N")
        return device


def pick_device(config: ParallelConfig) -> torch.device:
    gpus = 0 if config.device == "cpu" else torch.cuda.device_count()
    if gpus and (
        fault := _why_cuda_is_unusable(torch.device(config.device.replace("auto", "cuda")))
    ):
        if config.device != "auto":
            raise InputError(f"trainer.device={config.device}, but {fault} Or use cpu.")
        _warn_once(f"Running on the CPU, because {fault}")
        gpus = 0
    device = torch.device(config.device.replace("auto", "cuda" if gpus else "cpu"))
    if device.type == "cuda" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if device.index is not None or processes > gpus:
            raise InputError(
                f"Each of this node's {processes} processes needs its own GPU, and torch finds "
                f"{gpus}. Start fewer on each node, and set trainer.device to auto or cpu."
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if device.type == "cuda":
        if (device.index or 0) >= gpus:
            raise InputError(
                f"trainer.device={config.device}, but torch finds {gpus} GPUs. Use auto or cpu."
            )
        if config.precision == "bf16" and not has_bf16_units(device):
            raise InputError("This GPU has no units for bf16. Set trainer.precision=fp16 or auto.")
    return device


def _why_cuda_is_unusable(device: torch.device) -> str | None:
    """torch counts GPUs without starting CUDA, so it counts those that it cannot use too."""
    wheel = f"torch {torch.__version__}"
    with warnings.catch_warnings(action="ignore"):  # torch's own take several paragraphs
        try:
            if not torch.cuda.is_available():
                raise RuntimeError
            index = device.index or int(os.environ.get("LOCAL_RANK", 0))
            major, minor = torch.cuda.get_device_capability(
                min(index, torch.cuda.device_count() - 1)
            )
        except (RuntimeError, AssertionError):
            return (
                f"{wheel} cannot start CUDA: the driver is probably too old for it. Update the "
                "driver, or install a torch for its CUDA version."
            )
    # Machine code runs on later cards of its generation, and PTX on any later card.
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    fitting = (
        (int(high), int(low)) <= (major, minor) and (kind == "compute" or int(high) == major)
        for kind, high, low in built
    )
    if built and not any(fitting):
        return f"{wheel} has no kernels for this GPU (sm_{major}{minor}). Install a torch that has."
    return None


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


@contextmanager
def using_device(config: ParallelConfig) -> Iterator[None]:
    """Make it the current one, and set TF32. Both are restored, and the random state too."""
    device = pick_device(config)
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with current, tf32(config.tf32), random_state_kept(device):
        yield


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


def rough_speed(device: torch.device, precision: str) -> float:
    """How fast one process trains, in CPU cores with bf16 units."""
    precision = best_precision(device) if precision == "auto" else precision
    if device.type == "cuda":
        units = torch.cuda.get_device_properties(device).multi_processor_count
        return units * (0.5 if precision == "fp32" else 1.5)
    has_units = precision == "bf16" and has_bf16_units(device)
    return torch.get_num_threads() ** 0.7 * (1.0 if has_units else 0.6)


def best_workers(device: torch.device) -> int:
    """On a CPU, the step itself uses every core."""
    if device.type == "cpu":
        return 0
    on_node, neighbours = os.cpu_count() or 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else on_node
    # torchrun's processes share the cores that they are allowed. Slurm's tasks may have their own.
    shared = allowed if "TORCHELASTIC_RUN_ID" in os.environ else on_node
    return min(max(min(allowed, shared // neighbours) - 1, 0), _MOST_WORKERS)
