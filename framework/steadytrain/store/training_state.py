"""Everything that a run must remember to go on exactly where it stopped."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from steadytrain.distributed.ranks import Ranks
from steadytrain.errors import InputError
from steadytrain.stability import shards
from steadytrain.stability.nested import map_tensors
from steadytrain.stability.weight_dtypes import widen_as_stored
from steadytrain.storage import Weights
from steadytrain.store.checkpoints import Checkpoints
from steadytrain.store.migrations import migrated

Part = TypeVar("Part")


class TrainingState:
    """The parts that have a `state_dict`. Checkpoints hold them whole, whatever the ranks."""

    def __init__(self, checkpoints: Checkpoints, ranks: Ranks) -> None:
        self._checkpoints, self.ranks = checkpoints, ranks
        self._parts: dict[str, Any] = {}
        self.saved_step = ranks.share(checkpoints.newest_intact() if ranks.is_main else None)
        self._resumed = migrated(checkpoints.load(self.saved_step)) if self.saved_step else {}
        self.assets: dict[str, Any] = self._resumed.get("assets", {})
        if ranks.is_main:
            checkpoints.set_aside_after(self.saved_step or 0)

    def track(self, name: str, part: Part) -> Part:
        """Store `part` in checkpoints. In a resumed run it gets its state now."""
        self._parts[name] = part
        if name in self._resumed:
            self._load(name, self._resumed.pop(name))
        return part

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts.items()}

    def save(self, step: int, weights: Weights, is_damaged: bool = False) -> None:
        if step == self.saved_step and not is_damaged:
            return
        state = map_tensors(self._collected, self.state_dict())
        if self.ranks.is_main:
            self._checkpoints.save(step, weights, state | {"assets": weights.assets}, is_damaged)
        if not is_damaged:
            self.saved_step = step

    def is_intact(self, step: int) -> bool:
        return bool(self.ranks.share(self.ranks.is_main and self._checkpoints.is_intact(step)))

    def rewind(self, step: int, kept: Iterable[str]) -> dict[str, Any]:
        """Go back to a checkpoint, and remove the later ones. Returns the state that it holds."""
        stored = migrated(self._checkpoints.load(step))
        self.saved_step = step
        for name in self._parts:
            if name in stored and name not in kept:
                self._load(name, stored[name])
        if self.ranks.is_main:
            self._checkpoints.remove_after(step)
        return stored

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
        return whole.cpu() if self.ranks.is_main else torch.empty(0)
