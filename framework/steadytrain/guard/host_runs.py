"""What outlasts a run, in a host that may resume, train again or only evaluate."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from steadytrain.config.validation import validate
from steadytrain.distributed.wrapped_model import WrappedModel
from steadytrain.doctor.config import DoctorConfig
from steadytrain.doctor.cures import apply_flags, stabilize
from steadytrain.guard import arguments
from steadytrain.guard.counters import StepCounters
from steadytrain.guard.host_guard import HostGuard
from steadytrain.guard.host_loss import Scaler
from steadytrain.guard.parameters import Optimizer
from steadytrain.guard.step_guard import check_version
from steadytrain.stability.flags import Stability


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
        check_version(state)
        self._state, self.guard = copy.deepcopy(dict(state)), None
