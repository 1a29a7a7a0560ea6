"""What a replay found."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from steadytrain.doctor.replay.arithmetic import MatmulFlops
from steadytrain.doctor.replay.sites import ModuleOutputs
from steadytrain.doctor.replay.trace import Finding, Tracer
from steadytrain.doctor.report import Origin


@dataclass
class Outcome:
    loss_scale: float
    loss: float = 0.0
    """NaN if there is an `error`."""
    error: str | None = None
    """The exception that a non-finite value caused, if one did."""
    gradients: dict[str, Tensor] = field(default_factory=dict)
    """Unscaled. Empty if the loss is not finite, because backward is then left out."""
    norm: float = 0.0
    spoiled_buffers: list[str] = field(default_factory=list)
    tracer: Tracer | None = None
    causes: list[Finding] = field(default_factory=list)
    """If traced: what made the loss, or each gradient, non-finite. The likeliest comes first."""
    outputs: ModuleOutputs = field(default_factory=dict)
    """If traced or compared."""
    flops: MatmulFlops = field(default_factory=MatmulFlops)
    unnormalised_ctc: tuple[Origin, float] | None = None
    """A CTC loss whose input is not log-probabilities, and the median of its frames' sums."""
    is_routed: bool = False
    """Whether the forward pass picked among values, as a mixture of experts does."""

    @property
    def cause(self) -> Finding | None:
        return self.causes[0] if self.causes else None

    @property
    def forward_is_finite(self) -> bool:
        return math.isfinite(self.loss) and not self.spoiled_buffers

    @property
    def is_finite(self) -> bool:
        return self.forward_is_finite and math.isfinite(self.norm)

    def errors(self, reference: "Outcome") -> tuple[float, float]:
        """Of the loss and of the whole gradient, relative."""
        loss_error = abs(self.loss - reference.loss) / (abs(reference.loss) or 1.0)
        pairs = (
            (self.gradients.get(name, 0), exact) for name, exact in reference.gradients.items()
        )
        distance = math.hypot(*(float((found - exact).norm()) for found, exact in pairs))
        return loss_error, distance / (reference.norm or 1.0)
