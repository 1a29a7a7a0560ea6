"""What the doctor found."""

import shlex
import textwrap
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from steadytrain.doctor.budget import Resource
from steadytrain.errors import abridge, printable

Cause = Literal[
    "fp16_overflow",
    "fp16_underflow",
    "precision_loss",
    "bad_input",
    "unalignable",
    "undefined_operation",
    "overflow",
    "non_finite_weights",
    "gradient_norm_overflow",
    "non_finite_buffer",
    "loss_scale_overflow",
    "kernel_fault",
    "no_gradient",
    "unnormalised_input",
    "update_rounds_away",
    "update_overflow",
    "not_reproduced",
    "unknown",
]
Phase = Literal["forward", "backward", "input", "weights", "update"]
Blame = Literal["samples", "draw", "none", "unknown"]
_NO_SAMPLES: dict[Blame, str] = {
    "draw": "none is to blame: it is the random draw",
    "unknown": "the doctor could not tell",
}


@dataclass(frozen=True)
class Origin:
    phase: Phase
    module: str | None = None
    """As `named_modules` names it: "" is the model itself, and None is code outside it."""
    op: str | None = None
    """In backward, the forward operation whose gradient this is."""
    source: str | None = None
    tensor: str | None = None
    """The parameter, buffer or part of the batch at fault, if one is."""
    inputs: tuple[str, ...] = ()
    """The dtype, shape and range of each input."""
    output: str | None = None

    def __str__(self) -> str:
        place = {None: "the loss", "": "the model's own forward"}.get(self.module, self.module)
        subject = self.tensor or (f"{self.op} in {place}" if self.op else place)
        return f"{subject} ({', '.join(filter(None, [self.phase, self.source]))})"


@dataclass
class Report:
    cause: Cause | None = None
    """None for a healthy step."""
    origin: Origin | None = None
    samples: list[str | int] = field(default_factory=list)
    """Ids, or row numbers. Empty when no sample is to blame."""
    cure: list[str] = field(default_factory=list)
    """Overrides, for the command line or for `stabilize`. Only ever a proven cure."""
    verified: bool = False
    """Whether there is a cure, proven by a replay that was finite and correct."""
    files: list[str] = field(default_factory=list)
    explanation: str = ""
    proof: str = ""
    advice: str = ""
    replays: int = 0
    half_share: float | None = None
    """For a precision cure, the fraction of matmul FLOPs that stay in half precision."""
    loss_scale: float | None = None
    """For an fp16 cure, the loss scale at which it was proven."""
    could_not_run: list[str] = field(default_factory=list)
    """Candidates that raised an exception, each with its message."""
    ran_out_of: Resource | None = None
    """What cut the diagnosis short, if anything did."""
    blame: Blame = "none"
    """Whether the fault is that of `samples`, of a random draw, of neither, or it is not known."""
    parameters: list[str] = field(default_factory=list)
    """Those that get no gradient, or whose update goes wrong."""
    also: list[str] = field(default_factory=list)
    """Further silent faults of the same step, each with its cause and advice."""

    @property
    def is_of_the_batch(self) -> bool:
        """Internal. Whether the fault lies with the data or a draw, and not with the weights."""
        return self.blame in ("samples", "draw") or self.cause == "bad_input"

    def describe_samples(self, limit: int = 10) -> str:
        named = abridge(sample_names(self.samples), limit)
        return named or _NO_SAMPLES.get(self.blame, "none is to blame")

    def to_dict(self) -> dict[str, Any]:
        values = asdict(self)
        if self.origin:
            values["origin"]["inputs"] = list(self.origin.inputs)
        return {"format_version": 1, **values}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Report":
        """From `to_dict`, or from an incident's report.json, which holds more."""
        report = cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})
        if origin := values["origin"]:
            report.origin = Origin(**origin | {"inputs": tuple(origin["inputs"])})
        return report

    def __str__(self) -> str:
        if self.cause is None:
            return f"{self.explanation} {self.advice}".strip()
        rows = [("Cause", textwrap.fill(f"{self.cause}: {self.explanation}", 88))]
        if self.origin:
            rows += [("Origin", str(self.origin)), ("  in", "\n".join(self.origin.inputs))]
            rows += [("  out", self.origin.output or "")]
            rows += [("Samples", self.describe_samples())]
        rows += [("Files", "\n".join(self.files[:10]))]
        rows += [("Cure", shlex.join(self.cure) or "no flag is offered")]
        rows += [
            ("Proof", textwrap.fill(self.proof, 88)),
            ("Cost", self._cost()),
            ("Tried", "\n".join(textwrap.fill(line, 88) for line in self.could_not_run)),
            ("Advice", textwrap.fill(self.advice, 88)),
            *(("Also", textwrap.fill(fault, 88)) for fault in self.also),
        ]
        lines = (f"{label:<9}" + text.replace("\n", "\n" + " " * 9) for label, text in rows if text)
        return printable("\n".join(lines))

    def _cost(self) -> str:
        if self.half_share is None:
            return ""
        return f"{self.half_share:.1%} of matmul FLOPs stay in half precision"


def sample_names(samples: list[str | int]) -> list[str]:
    return [f"row {sample}" if isinstance(sample, int) else sample for sample in samples]
