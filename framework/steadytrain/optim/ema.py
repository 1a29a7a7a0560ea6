"""An exponential moving average of the weights, always in fp32."""

from typing import Any

import torch
from torch import nn

from steadytrain._util.tensors import sharded_like
from steadytrain.config.section import Section
from steadytrain.fields import Share


class EmaConfig(Section):
    decay: Share | None = None
    """The decay of an fp32 EMA of the weights, which validation and inference use. Update n uses
    at most n / (n + 9). Null turns the EMA off."""


class Ema:
    def __init__(self, config: EmaConfig, model: nn.Module) -> None:
        self._decay = config.decay or 0.0
        named = model.named_parameters() if self._decay else ()
        self._live = {name: p for name, p in named if p.requires_grad}
        self.average = {name: p.detach().float().clone() for name, p in self._live.items()}
        self._updates = 0

    @torch.no_grad()
    def update(self) -> None:
        if self._live:
            decay = min(self._decay, self._updates / (self._updates + 9))
            live = [p.float() for p in self._live.values()]
            torch._foreach_lerp_(list(self.average.values()), live, 1 - decay)
            self._updates += 1

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates, "average": self.average}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the model first: a run that had no average starts one from its weights."""
        self._updates = state["updates"] if self._live else 0
        for name, average in self.average.items():
            stored = state["average"].get(name)
            live = self._live[name].detach()
            average.copy_(live if stored is None else sharded_like(stored, average))
