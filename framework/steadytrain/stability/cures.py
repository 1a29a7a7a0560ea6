"""Cures: as overrides, and applied to a model for good or for one replay."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from steadytrain.config.validation import validate
from steadytrain.errors import InputError
from steadytrain.stability.applying import APPLIED_FLAGS, Guards
from steadytrain.stability.flags import DTYPE_FLAGS, Stability

Cure = Mapping[str, Any]
"""Values of stability flags."""

WHOLE_MODEL = "*"
_MODULE_LISTS = ("fp32_modules", "grad_clamp_modules")


class Proven(NamedTuple):
    cure: Cure
    proof: str
    half_share: float | None = None
    loss_scale: float | None = None


def stabilize(model: nn.Module, cure: Iterable[str], stability: Stability | None = None) -> Guards:
    """Apply these flags, and no others, to any model in place. `remove` on the result undoes it.

    They act under your own autocast or, with half-precision weights, under none.
    `stability` is for flags that your loss reads, and that no module of the model holds.
    If the cure has `grad_clamp` and you scale the loss, call `begin_step(scale)` on the result.
    """
    flags = parse_overrides([cure] if isinstance(cure, str) else cure)
    guards = Guards.of(model) or _idle_guards(model)
    guards.set_flags(flags, flag_holders(model, stability))
    guards.begin_step(guards.loss_scale)
    return guards


def apply_flags(model: nn.Module, stability: Stability | None) -> Guards:
    """A cure that the model already has stays, unless `stability` sets that flag itself.

    None turns no flag on.
    """
    earlier = Guards.of(model)
    if stability is None or (earlier and stability is earlier.stability):
        return earlier or _idle_guards(model)
    chosen = stability.model_dump(include=APPLIED_FLAGS & stability.model_fields_set)
    for flag in APPLIED_FLAGS - chosen.keys() if earlier else ():
        if earlier and (value := getattr(earlier.stability, flag)):
            setattr(stability, flag, value)
    guards = Guards(model, stability)
    guards.set_flags(chosen, flag_holders(model, None))  # our own layers read flags of their own
    return guards


def _idle_guards(model: nn.Module) -> Guards:
    return Guards(model, Stability(**dict.fromkeys([*DTYPE_FLAGS, "zero_infinity"], False)))


@contextmanager
def trying(model: nn.Module, cure: Cure, stability: Stability | None) -> Iterator[Guards]:
    earlier = Guards.of(model)
    guards = earlier or _idle_guards(model)
    loss_scale = guards.loss_scale
    try:
        with guards.flags_set(cure, flag_holders(model, stability)):
            yield guards
    finally:
        if earlier:
            guards.begin_step(loss_scale)
        else:
            guards.remove()


def flag_holders(model: nn.Module, stability: Stability | None) -> list[Stability | nn.CTCLoss]:
    """What the model's blocks and losses read their flags from."""
    held = [getattr(module, "stability", module) for module in model.modules()]
    found = [item for item in [stability, *held] if isinstance(item, Stability | nn.CTCLoss)]
    return list({id(holder): holder for holder in found}.values())


def as_overrides(cure: Cure) -> list[str]:
    def written(value: Any) -> str:
        if not isinstance(value, list):
            return value if isinstance(value, str) else json.dumps(value)
        # Unquoted, a name such as 1.10 would be read as a number.
        names = (repr(name) if name[0].isdigit() else name for name in value)
        return f"[{','.join(names)}]"

    return [f"stability.{flag}={written(value)}" for flag, value in cure.items()]


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    cure: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        section, _, flag = key.partition(".")
        if section != "stability" or not equals:
            raise InputError(f"'{override}' is not a cure. Write stability.FLAG=VALUE.")
        if flag in _MODULE_LISTS and text != "null":
            cure[flag] = [name.strip("'\" ") for name in text.strip("[]").split(",") if name]
        else:
            try:
                cure[flag] = json.loads(text)
            except ValueError:
                cure[flag] = text
    checked = validate(Stability, cure, "stability")
    return {flag: getattr(checked, flag) for flag in cure}
