"""Check what a user gives the guard, and name the fix."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from steadytrain.distributed.wrapped_model import WrappedModel
from steadytrain.errors import InputError, suggest
from steadytrain.guard.parameters import Optimizer
from steadytrain.stability.flags import Stability
from steadytrain.stability.precision import DTYPES


def check(model: object, precision: object, stability: object) -> None:
    if not isinstance(model, nn.Module | WrappedModel):
        raise InputError(f"The model is a {type(model).__name__}. Give a torch.nn.Module.")
    if precision not in DTYPES:
        raise InputError(f"There is no precision '{precision}'. {suggest(str(precision), DTYPES)}")
    if not isinstance(stability, Stability | None):
        raise InputError(
            f"stability is a {type(stability).__name__}. Give steadytrain.Stability(...)."
        )


def optimizers(given: Any) -> list[Optimizer]:
    found = list(given) if isinstance(given, list | tuple) else [given]
    if not (found and all(hasattr(each, "param_groups") for each in found)):
        raise InputError(
            f"The optimizer is a {type(given).__name__}. Give a torch optimizer, or a list of them."
        )
    return found


def micro_batches(given: Iterable[Any]) -> list[Any]:
    if isinstance(given, Tensor | Mapping) or not (found := list(given)):
        raise InputError(
            "accumulate takes a list of one or more micro-batches. For one batch, call step."
        )
    return found


def shares(weights: Iterable[float], count: int) -> list[float]:
    values = [float(weight) for weight in weights]
    if len(values) != count or min(values) < 0 or not 0 < sum(values) < math.inf:
        raise InputError(
            f"weights is {values}. Give one number for each of the {count} micro-batches, none "
            "negative and not all zero."
        )
    return [value / sum(values) for value in values]
