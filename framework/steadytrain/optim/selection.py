"""Freeze parameters, or scale their learning rate, by name."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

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


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    for parameter in to_freeze(model, patterns, None):
        parameter.requires_grad_(False)


class InitialFreeze:
    """Keeps some of an optimizer's parameters unchanged during the first steps."""

    def __init__(self, parameters: Iterable[Tensor], steps: int, is_distributed: bool) -> None:
        self._parameters, self._steps = set(parameters), steps
        # DDP and FSDP fix at the start which gradients they exchange, so there they are computed.
        self._skips_gradients = not is_distributed
        self._is_on = False

    def begin_step(self, step: int) -> bool:
        """Returns whether they thaw at this step."""
        was_on, self._is_on = self._is_on, step <= self._steps
        self.drop_gradients(was_on)
        if self._skips_gradients and was_on != self._is_on:
            for parameter in self._parameters:
                parameter.requires_grad_(not self._is_on)
        return bool(self._parameters) and step == self._steps + 1

    def drop_gradients(self, always: bool = False) -> None:
        for parameter in self._parameters if always or self._is_on else ():
            parameter.grad = None

    def without_frozen(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """So that their gradients count in no norm."""
        if not self._is_on:
            return groups
        frozen = self._parameters
        return [g | {"params": [p for p in g["params"] if p not in frozen]} for g in groups]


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
