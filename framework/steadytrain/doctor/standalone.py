"""`diagnose`: the doctor on any model, outside a training loop."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

from torch import Tensor, nn

from steadytrain.doctor.case import Case
from steadytrain.doctor.config import MAX_REPLAYS
from steadytrain.doctor.diagnosis import Diagnosis
from steadytrain.doctor.report import Report
from steadytrain.doctor.updates import checked_optimizers, held_by
from steadytrain.doctor.wording import NOT_AGAIN
from steadytrain.errors import InputError, suggest
from steadytrain.stability.flags import Stability
from steadytrain.stability.precision import DTYPES, Precision

_MOST_BATCHES, _REPLAYS_PER_BATCH = 100, 10


def diagnose(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    batch: Any,
    precision: Precision = "fp32",
    *,
    optimizer: Any = None,
    loss_scale: float = 1.0,
    stability: Stability | None = None,
    max_replays: int = MAX_REPLAYS,
    more_batches: Iterable[Any] = (),
) -> Report:
    """Replay `loss_fn(model, batch)` and its backward pass, and report what is wrong with them.

    The replays run under autocast at `precision`, from the random state of the moment. Weights,
    gradients, buffers and random state are left as they were. One update of `optimizer`, which
    may be a list, is tried on a copy. `stability` is for flags that the loss reads, and that no
    module of the model holds. A cure has to hold on `more_batches` too.
    """
    if precision not in DTYPES:
        raise InputError(f"There is no precision '{precision}'. {suggest(str(precision), DTYPES)}")
    if not 0 < loss_scale < math.inf or max_replays < 1:
        raise InputError("loss_scale and max_replays must be positive and finite.")
    if isinstance(more_batches, Tensor | Mapping):
        raise InputError("more_batches takes a list of batches. Write more_batches=[batch].")
    more = list(islice(more_batches, _MOST_BATCHES + 1))
    if len(more) > _MOST_BATCHES:
        raise InputError(f"more_batches takes {_MOST_BATCHES} batches at most. Pass a few.")
    case = Case(
        model, loss_fn, [batch], precision, loss_scale, stability=stability, more_batches=more
    )
    if optimizer is not None:
        case.optimizers = checked_optimizers(optimizer)
        case.trained = held_by(case.optimizers, model)
        if not case.trained:
            raise InputError(
                "The optimizer holds none of the model's trainable parameters. Build it from "
                "model.parameters(), after anything that replaces them."
            )
    report = Diagnosis(case, max_replays + _REPLAYS_PER_BATCH * len(more)).report()
    if report.cause is None:
        report.advice = report.advice or NOT_AGAIN
    return report
