"""A step, and the right diagnosis of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from steadytrain.seeding import seed_all
from steadytrain.stability.precision import Precision

CPU = torch.device("cpu")


@dataclass
class Case:
    model: Any
    loss_fn: Callable[[Any, Any], Tensor]
    batch: Any
    precision: Precision
    module: str | None = None
    """The end of the name of the module at fault, if there is one such module."""
    rows: list[int] | None = None
    """The samples to blame. None if either answer will do."""
    curable: bool = False
    """By a precision flag or `zero_infinity`."""
    is_healthy: bool = False
    op: str | None = None
    """A pattern, as `cause` and `clue` are."""
    cause: str | None = None
    clue: str | None = None
    """What the printed report has to say, to be of use."""
    fresh: Callable[[], Any] | None = None
    """Makes another batch with the same fault."""
    seed: int = 1
    """Of the step's random draws."""
    optimizer: Callable[[Any], Any] | None = None
    """Builds one from the parameters, for a fault that only an update shows."""

    @property
    def loss_scale(self) -> float:
        return 1024.0 if self.precision == "fp16" else 1.0


CASES: dict[str, Callable[[], Case]] = {}


def case(build: Callable[[], Case]) -> Callable[[], Case]:
    def seeded() -> Case:
        seed_all(0, CPU)
        built = build()
        seed_all(built.seed, CPU)
        return built

    CASES[build.__name__] = seeded
    return build
