"""What the integrations share: the guard's state between runs, and replacing a host's methods."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import update_wrapper
from pathlib import Path
from types import MethodType
from typing import Any, NoReturn

from torch import nn

from steadytrain.config.validation import validate
from steadytrain.distributed.wrapped_model import WrappedModel
from steadytrain.doctor.budget import DoctorConfig
from steadytrain.errors import InputError
from steadytrain.guard import arguments
from steadytrain.guard.gradients import Optimizer
from steadytrain.guard.step_guard import upgraded_state
from steadytrain.guard.verdict import StepCounters
from steadytrain.integrations.host_guard import HostGuard, Scaler
from steadytrain.stability.cures import apply_flags, stabilize
from steadytrain.stability.flags import Stability

_UPDATE_IN_BACKWARD = {
    "Lomo": "LOMO",
    "AdaLomo": "AdaLOMO",
    "LayerWiseDummyOptimizer": "a layer-wise optimizer",
}
USE_DDP = "Train on one device or under DDP."


@contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of this object's method become `wrapper(method, *args, **kwargs)`."""
    attributes, method = vars(owner), getattr(owner, name)
    had_own = name in attributes

    def call(_: object, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs) if is_active else method(*args, **kwargs)

    # A method, since torch's schedulers take `optimizer.step` apart.
    bound = MethodType(update_wrapper(call, getattr(method, "__func__", method)), owner)
    attributes[name], is_active = bound, True
    try:
        yield
    finally:
        is_active = False
        if attributes.get(name) is bound:  # other code may have wrapped it since
            del attributes[name]
            if had_own:
                attributes[name] = method


def refuse(what: str, fix: str) -> NoReturn:
    raise InputError(f"The step guard does not support {what}. {fix}")


def refuse_classes(part: object, unsupported: Mapping[str, str], fix: str) -> None:
    """By the names of its classes, whose libraries may not be installed."""
    for kind in type(part).__mro__:
        if kind.__name__ in unsupported:
            refuse(unsupported[kind.__name__], fix)


def check_optimizer(optimizer: object) -> None:
    fix = "It updates weights during backward, before they can be checked. Use another optimizer."
    refuse_classes(getattr(optimizer, "optimizer", optimizer), _UPDATE_IN_BACKWARD, fix)


class HostRuns:
    """Each run has its own guard, since its optimizer and wrappers are new."""

    def __init__(
        self,
        stability: Stability | None,
        incidents: Path | str | None,
        doctor: Mapping[str, Any] | None,
    ) -> None:
        arguments.check_stability(stability)
        validate(DoctorConfig, doctor or {}, "doctor")
        self._given, self._incidents, self._doctor = stability, incidents, doctor
        self._module: nn.Module | None = None
        self._stability: Stability | None = None
        self._state: dict[str, Any] = {}
        self.guard: HostGuard | None = None

    @property
    def counts(self) -> dict[str, int]:
        return self.state_dict().get("counts") or StepCounters(Stability()).counts

    @property
    def cures(self) -> list[dict[str, Any]]:
        return self.state_dict().get("healed", [])

    def use_model(self, model: nn.Module) -> None:
        """Another model starts afresh. Cures change the flags, so each has a copy of those."""
        if (module := WrappedModel(model).module) is not self._module:
            self._module, self._stability = module, copy.deepcopy(self._given)
            self._state, self.guard = {}, None

    def apply_flags(self) -> None:
        """With the stored cures, for evaluation outside a run."""
        if self._module is None or self.guard:
            return
        if self._stability:
            apply_flags(self._module, self._stability)
        for healing in self.cures:
            stabilize(self._module, healing["cure"])

    def start(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scaler: Scaler | None,
        steps_done: int,
        checks_whole_model: bool = False,
    ) -> HostGuard:
        """A run from step 0 inherits only the cures, which the model still has."""
        settings = self._stability, self._incidents, self._doctor, checks_whole_model
        guard = HostGuard(model, optimizer, scaler, *settings)
        if state := self.state_dict():
            fresh = guard.state_dict() | {"healed": state["healed"]}
            guard.load_state_dict(state if steps_done else fresh)
        self.guard = guard
        return guard

    def finish(self) -> None:
        self._state, self.guard = self.state_dict(), None

    def state_dict(self) -> dict[str, Any]:
        """Empty before the first run."""
        return self.guard.state_dict() if self.guard else copy.deepcopy(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state, self.guard = upgraded_state(state), None
