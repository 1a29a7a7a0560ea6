"""Check what a user gives the guard, and name the fix."""

import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from steadytrain.distributed.wrapped_model import WrappedModel
from steadytrain.doctor.probes.updates import checked_optimizers
from steadytrain.errors import InputError, suggest
from steadytrain.guard.gradients import Optimizer
from steadytrain.stability.flags import Stability
from steadytrain.stability.precision import DTYPES


def check(model: object, precision: object, stability: object) -> None:
    if not isinstance(model, nn.Module | WrappedModel):
        raise InputError(f"The model is a {type(model).__name__}. Give a torch.nn.Module.")
    if isinstance(model, nn.Module):
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if is_lazy(tensor):
                raise InputError(
                    f"{name} is lazy, and has no values yet. Run one batch through the model "
                    "before you build the guard."
                )
    if precision not in DTYPES:
        raise InputError(f"There is no precision '{precision}'. {suggest(str(precision), DTYPES)}")
    check_stability(stability)


def check_stability(given: object) -> None:
    if not isinstance(given, Stability | None):
        raise InputError(f"stability is a {type(given).__name__}. Give steadytrain.Stability(...).")


def optimizers(given: Any) -> list[Optimizer]:
    found = checked_optimizers(given)
    for optimizer in found:
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise InputError(
                f"{type(optimizer).__name__} needs a closure, and would run passes that the guard "
                "cannot check. Use another optimizer."
            )
    return found


def check_loss_function(given: object) -> None:
    if not callable(given):
        raise InputError(
            f"loss_fn is a {type(given).__name__}. Give a function, loss_fn(model, batch), so that "
            "the guard can take the step again."
        )


def micro_batches(given: Iterable[Any]) -> list[Any]:
    if isinstance(given, Tensor | Mapping) or not (found := list(given)):
        raise InputError(
            "accumulate takes a list of one or more micro-batches. For one batch, call step."
        )
    return found


def shares(weights: Iterable[float] | None, count: int) -> list[float]:
    values = [1.0] * count if weights is None else list(map(float, weights))
    if len(values) != count or min(values) < 0 or not 0 < sum(values) < math.inf:
        raise InputError(
            f"weights is {values}. Give one number for each of the {count} micro-batches, none "
            "negative and not all zero."
        )
    return [value / sum(values) for value in values]
