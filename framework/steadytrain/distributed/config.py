"""The keys under `trainer` that say where and how the model runs."""

import re
from typing import Literal

from pydantic import PositiveFloat, field_validator

from steadytrain.config.section import Section
from steadytrain.stability.precision import Precision


class ParallelConfig(Section):
    precision: Literal[Precision, "auto"] = "fp32"
    """bf16 and fp16 are mixed precision: trainable weights stay fp32. They run on a CPU too. `auto`
    is bf16 where the hardware has units for it, else fp16 on tensor cores, else fp32."""
    tf32: bool = False
    """On CUDA, let fp32 matmuls and convolutions round their operands to TF32's 10-bit mantissa."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    compile: bool = False
    """Run each block through `torch.compile`."""
    activation_checkpointing: bool = False
    """Compute each block again in backward, to save memory."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """Under torchrun: whether each process holds the whole training state, or a shard."""
    find_unused_parameters: bool = False
    """DDP needs this if a step can leave a parameter without a gradient."""
    timeout_minutes: PositiveFloat = 30.0
    """How long processes wait for each other. A diagnosis gets half of it."""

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
