"""Everything that a run must remember to go on exactly where it stopped."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, TypeVar

from torch import Tensor, nn

from steadytrain._util.files import split_state
from steadytrain._util.tensors import sharded_like
from steadytrain.distributed.ranks import Ranks
from steadytrain.errors import InputError
from steadytrain.stability.weight_dtypes import widen_as_stored
from steadytrain.store.background import HostCopies, Writer
from steadytrain.store.checkpoints import Checkpoints
from steadytrain.store.migrations import migrated
from steadytrain.store.weights import (
    Weights,
    base_fields,
    load_stored_state,
    stored_base,
    stored_state,
)

Part = TypeVar("Part")
Copy = Callable[[Tensor], Tensor]


class TrainingState:
    """The parts that have a `state_dict`. Checkpoints hold them whole, whatever the ranks."""

    def __init__(self, checkpoints: Checkpoints, ranks: Ranks) -> None:
        self._checkpoints, self.ranks = checkpoints, ranks
        self._parts: dict[str, Any] = {}
        self.writer, self._copies = Writer(), HostCopies(ranks.is_main)
        self.saved_step = ranks.share(checkpoints.newest_intact() if ranks.is_main else None)
        self._resumed = migrated(checkpoints.load(self.saved_step)) if self.saved_step else {}
        self.assets: dict[str, Any] = self._resumed.get("assets", {})
        self.base = stored_base(self._resumed)
        if ranks.is_main:
            checkpoints.set_aside_after(self.saved_step or 0)

    def track(self, name: str, part: Part) -> Part:
        """Store `part` in checkpoints. In a resumed run it gets its state now."""
        self._parts[name] = part
        if name in self._resumed:
            self._load(name, self._resumed.pop(name))
        return part

    def state_dict(self) -> dict[str, Any]:
        return {
            name: stored_state(part) if isinstance(part, nn.Module) else part.state_dict()
            for name, part in self._parts.items()
        }

    def save(
        self,
        step: int,
        weights: Callable[[Copy], Weights],
        then: Callable[[], None] = lambda: None,
        is_damaged: bool = False,
    ) -> None:
        """Returns once the state is copied. The main rank's `writer` writes it, and calls `then`.

        `weights` is given the function that copies a tensor.
        """
        self.writer.finish()
        before = self.saved_step
        if step == before and not is_damaged:
            return self.writer.start(then) if self.ranks.is_main else None
        with self.copying() as copy:
            state, stored = self.state_dict(), weights(copy)
            copies = {id(tensor): copy(tensor) for tensor in split_state(state)[1].values()}
        self.saved_step = before if is_damaged else step
        if not self.ranks.is_main:
            return None
        state = deepcopy(state | {"assets": stored.assets} | base_fields(stored.base), copies)

        def write() -> None:
            try:
                self._checkpoints.save(step, stored, state, is_damaged)
            except BaseException:
                self.saved_step = before
                raise
            then()

        return self.writer.start(write)

    def copying(self) -> HostCopies:
        """Once the last checkpoint is written, as its memory is used again."""
        self.writer.finish()
        return self._copies

    def is_intact(self, step: int) -> bool:
        self.writer.wait()
        checkpoints = self._checkpoints
        is_here = self.ranks.is_main and (step > 0 or checkpoints.path(0).is_dir())
        return bool(self.ranks.share(is_here and checkpoints.is_intact(step)))

    def rewind(self, step: int, kept: Iterable[str]) -> dict[str, Any]:
        """Go back to a checkpoint, and remove the later ones. Returns the state that it holds."""
        self.writer.wait()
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
                state = {key: sharded_like(t, now.get(key)) for key, t in state.items()}
                load_stored_state(part, state)
            else:
                part.load_state_dict(state)
        except (RuntimeError, KeyError) as error:
            raise InputError(f"The checkpoint's {name} does not fit this run: {error}") from None
