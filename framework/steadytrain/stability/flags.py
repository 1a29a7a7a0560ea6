"""The one object that blocks, losses and hooks read at run time."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
)

from steadytrain.config.section import Section
from steadytrain.fields import Names

ClampSpec = float | Sequence[float | bool]
DTYPE_FLAGS = ("fp32_residual", "fp32_modulation", "fp32_norm")


class ClampBounds(NamedTuple):
    low: float
    high: float
    warn: bool = False

    @classmethod
    def parse(cls, spec: ClampSpec) -> "ClampBounds":
        match spec:
            case int() | float() if not isinstance(spec, bool):
                bounds = cls(-spec, spec)
            case [int() | float() as low, int() | float() as high]:
                bounds = cls(low, high)
            case [int() | float() as low, int() | float() as high, bool() as warn]:
                bounds = cls(low, high, warn)
            case _:
                raise ValueError("write 5, [-1, 5] or [-1, 5, true]")
        if not -math.inf < bounds.low < bounds.high < math.inf:
            raise ValueError("the bounds must be finite, and the lower one below the upper one")
        if not bounds.low <= 0 <= bounds.high:
            raise ValueError("the bounds must include 0, or they would invent a gradient")
        return bounds


def _checked_clamp(spec: Any) -> Any:
    if spec is not None:
        ClampBounds.parse(spec)
    return spec


def _off_is_none(value: Any) -> Any:
    return "none" if value in (False, None, "off") else value  # YAML reads `off` as false


class Stability(Section):
    """Flags never change parameter names or shapes, and may be changed between steps."""

    fp32_residual: bool = True
    """Keep the residual stream, and the gated outputs added to it, in fp32. This doubles the memory
    of the saved stream. When off, the built-in blocks add in half precision."""
    fp32_modulation: bool = True
    """Run the timestep embedding, AdaLN projections and `1 + scale` in fp32."""
    fp32_norm: bool = True
    """Compute the statistics and epsilon of LayerNorm, RMSNorm and GroupNorm in fp32. When off,
    they use the input's dtype, and fp16 overflows when it squares 256 or more."""
    zero_infinity: bool = True
    """Log the utterances that CTC cannot align, and leave them out of the loss and its
    denominator."""
    grad_clamp: Annotated[Any, PlainValidator(_checked_clamp)] = None
    """Clamp gradients during the backward pass, before they propagate: 5 means [-5, 5], and [-1, 5,
    true] also warns when an infinite value is clamped."""
    grad_clamp_modules: Names | None = None
    """Names or globs of the modules to clamp at. Null: the blocks and the output."""
    inf_check: Annotated[Literal["none", "warn", "raise"], BeforeValidator(_off_is_none)] = "none"
    """On a bad step, log the first module that made a non-finite value. `raise` also stops the
    run."""
    fp32_modules: Names = []  # noqa: RUF012 (pydantic copies defaults)
    """Names or globs of modules to run in fp32 with autocast off. Their outputs stay fp32."""
    attention_backend: Literal["efficient", "flash", "math"] | None = None
    """The kernel of every `scaled_dot_product_attention` inside the model. Inputs that this kernel
    cannot take go to `math`, which stores all attention weights. Null: torch chooses."""
    disable_compile: bool = False
    """Run the model eagerly, even if `trainer.compile` or `torch.compile` has compiled it."""
    clip_norm: PositiveFloat | None = None
    """The limit on the global gradient norm. In the trainer, `auto` is 1 for AdamW and Muon. For
    other optimizers it is null, which disables clipping, because clipping would slow SGD down."""
    on_bad_step: Literal["skip", "raise"] = "skip"
    """After a step with a non-finite loss, gradient or buffer, `skip` goes on with the next batch,
    and `raise` stops the run with status 3."""
    max_bad_steps: PositiveInt = 10
    """After this many bad steps in a row, the run rolls back. If no rollback could help, it stops
    with status 3."""
    spike_factor: float | None = Field(None, gt=1)
    """A step is a spike if its gradient norm or loss is this far above both its recent range and
    that of the first steps. Its gradient is cut to that limit. Null: no step is."""
    max_rollbacks: NonNegativeInt = 3
    """How many times a run may go back to its last good checkpoint, rescues included."""
    heal: bool = False
    """Apply a cure that the doctor has proven, and take the step again. Also rescue a run that
    blows up."""
