"""Freeze parameters, or scale their learning rate, by name."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.optim import Optimizer

from steadytrain.errors import InputError, suggest

log = logging.getLogger(__name__)


def matching(model: nn.Module, pattern: str, key: str) -> list[nn.Parameter]:
    """From the start of their names or, if none matches there, at any depth."""
    named = dict(model.named_parameters(remove_duplicate=False))
    for glob in (f"{pattern}.*", f"*.{pattern}.*"):
        if found := [p for name, p in named.items() if fnmatchcase(f"{name}.", glob)]:
            return list(dict.fromkeys(found))
    modules = {name for name, _ in model.named_modules() if name}
    advice = suggest(pattern, modules | {name.rpartition(".")[2] for name in modules})
    raise InputError(f"{key}: no module or parameter is named '{pattern}'. {advice}")


def to_freeze(model: nn.Module, patterns: Sequence[str], until: int | None) -> list[nn.Parameter]:
    """The trainable parameters that `optim.freeze` names."""
    named = {p for pattern in patterns for p in matching(model, pattern, "optim.freeze")}
    trainable = [p for p in model.parameters() if p.requires_grad]
    chosen = [p for p in trainable if p in named]
    if patterns and len(chosen) == len(trainable):
        raise InputError("optim.freeze leaves nothing to train. Name fewer modules.")
    if patterns:
        span = f" for the first {until:,} steps" if until else ""
        log.info("Freezing %s parameters%s", _count(chosen), span)
    return chosen


def apply_lr_factors(
    optimizers: Sequence[Optimizer], model: nn.Module, factors: Mapping[str, float]
) -> None:
    """Splits each parameter group by factor. The last pattern that matches decides."""
    pattern_of = {p: name for name in factors for p in matching(model, name, "optim.lr_factors")}
    for pattern, factor in factors.items():
        scaled = (p for p, name in pattern_of.items() if name == pattern and p.requires_grad)
        log.info("Learning rate x %g for %s: %s parameters", factor, pattern, _count(scaled))
    for optimizer in optimizers if factors else ():
        groups = []
        for group in optimizer.param_groups:
            by_factor: dict[float, list[Tensor]] = {}
            for p in group["params"]:
                by_factor.setdefault(factors[pattern_of[p]] if p in pattern_of else 1, []).append(p)
            shared = {key: value for key, value in group.items() if key != "param_names"}
            groups += [
                shared | {"params": ps, "lr": group["lr"] * f} for f, ps in by_factor.items()
            ]
        optimizer.param_groups[:] = groups


def _count(parameters: Iterable[Tensor]) -> str:
    return f"{sum(parameter.numel() for parameter in parameters):,}"
