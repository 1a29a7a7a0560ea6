"""Dynamic loss scaling for fp16, with a floor."""

from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from steadytrain.config.section import Section

_CEILING = 2.0**24


class LossScaleConfig(Section):
    initial: float = Field(2.0**14, gt=0, le=_CEILING)
    """The loss scale at the first step, in fp16."""
    floor: PositiveFloat = 1.0
    """Gradients that are not finite at this scale make a bad step, not an overflow."""
    growth_every: PositiveInt = 1000
    """The scale doubles after this many good steps without overflow."""

    @model_validator(mode="after")
    def _starts_above_floor(self) -> Self:
        if self.initial < self.floor:
            raise ValueError("initial must not be below floor")
        return self


class LossScale:
    """torch's GradScaler halves on every bad step, down to zero. This one is told of overflow."""

    def __init__(self, config: LossScaleConfig, enabled: bool) -> None:
        self._growth_every = config.growth_every
        self._ceiling = _CEILING if enabled else 1.0
        self.floor = config.floor if enabled else 1.0
        self.value = config.initial if enabled else 1.0
        self._good_steps = 0

    def lower(self) -> None:
        self.value = max(self.value / 2, self.floor)
        self._good_steps = 0

    def count_good_step(self) -> None:
        self._good_steps = (self._good_steps + 1) % self._growth_every
        if self._good_steps == 0:
            self.value = min(self.value * 2, self._ceiling)

    def state_dict(self) -> dict[str, float]:
        return {"value": self.value, "good_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.value = min(max(state["value"], self.floor), self._ceiling)
        self._good_steps = int(state["good_steps"])
