"""Everything that a run must remember to go on exactly where it stopped."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from steadytrain.data.loading import Position
from steadytrain.errors import InputError
from steadytrain.recipe import Recipe
from steadytrain.schema import TrainerConfig
from steadytrain.stability import shards
from steadytrain.stability.nested import map_tensors
from steadytrain.store.checkpoints import Checkpoints
from steadytrain.store.storage import Weights
from steadytrain.training.ranks import Ranks
from steadytrain.training.weight_dtypes import widen_as_stored

Part = TypeVar("Part")


@dataclass
class Progress:
    step: int = 0
    minutes: float = 0.0
    position: Position = field(default_factory=Position)
    best: list[list[Any]] = field(default_factory=list)
    """The score and step of the best validations, best first."""

    @property
    def best_steps(self) -> list[int]:
        return [step for _, step in self.best]

    @property
    def best_step(self) -> int | None:
        return next(iter(self.best_steps), None)

    def is_over(self, limits: TrainerConfig) -> bool:
        steps, minutes = limits.max_steps or math.inf, limits.max_minutes or math.inf
        return self.step >= steps or self.minutes >= minutes

    def share_done(self, limits: TrainerConfig) -> float:
        """For the schedule. Taken at the middle of the coming step, so no step's rate is zero."""
        if limits.max_steps is not None:
            return (self.step + 0.5) / limits.max_steps
        return self.minutes / (limits.max_minutes or math.inf)

    def note_validation(self, metrics: dict[str, float], recipe: Recipe[Any]) -> None:
        # The loss breaks ties, which error rates often have.
        score = [metrics.get(f"valid/{name}", math.nan) for name in (recipe.monitor, "loss")]
        score[0] *= -1 if recipe.higher_is_better else 1
        kept = recipe.config.checkpoint.average_best or 1
        if all(map(math.isfinite, score)):
            self.best = sorted([*self.best, [score, self.step]])[:kept]

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, position=Position(*state["position"]))


class TrainingState:
    """The parts that have a `state_dict`. Checkpoints hold them whole, whatever the ranks."""

    def __init__(self, checkpoints: Checkpoints, ranks: Ranks) -> None:
        self._checkpoints, self._ranks = checkpoints, ranks
        self._parts: dict[str, Any] = {}
        self._saved_step = ranks.share(checkpoints.newest_intact() if ranks.is_main else None)
        self._resumed = checkpoints.load(self._saved_step) if self._saved_step else {}
        self.assets: dict[str, Any] = self._resumed.get("assets", {})
        if ranks.is_main:
            checkpoints.set_aside_after(self._saved_step or 0)

    def track(self, name: str, part: Part) -> Part:
        """Store `part` in checkpoints. In a resumed run it gets its state now."""
        self._parts[name] = part
        if name in self._resumed:
            self._load(name, self._resumed.pop(name))
        return part

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts.items()}

    def save(self, step: int, weights: Weights) -> None:
        if step == self._saved_step:
            return
        state = map_tensors(self._collected, self.state_dict())
        if self._ranks.is_main:
            self._checkpoints.save(step, weights, state | {"assets": weights.assets})
        self._saved_step = step

    def rewind(self, step: int, kept: Iterable[str]) -> bool:
        """Go back to a checkpoint, and remove the later ones. False if it is damaged or gone."""
        if not self._ranks.share(self._ranks.is_main and self._checkpoints.is_intact(step)):
            return False
        stored = self._checkpoints.load(step)
        for name in self._parts:
            if name not in kept:
                self._load(name, stored[name])
        if self._ranks.is_main:
            self._checkpoints.remove_after(step)
        self._saved_step = step
        return True

    def _load(self, name: str, state: dict[str, Any]) -> None:
        part = self._parts[name]
        try:
            if isinstance(part, nn.Module):
                widen_as_stored(part, state)
                now = part.state_dict()
                state = {key: shards.split_like(t, now.get(key)) for key, t in state.items()}
            part.load_state_dict(state)
        except (RuntimeError, KeyError) as error:
            raise InputError(f"The checkpoint's {name} does not fit this run: {error}") from None

    def _collected(self, tensor: Tensor) -> Tensor:
        """One at a time, so that no device has to hold the whole state."""
        whole = shards.whole(tensor.detach())
        return whole.cpu() if self._ranks.is_main else torch.empty(0)
