"""Save and restore all that a run must remember, so that it goes on exactly where it stopped."""

import logging
from collections import defaultdict
from collections.abc import Callable
from concurrent import futures
from copy import copy as shallow_copy
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from steadytrain._util.files import split_state
from steadytrain._util.tensors import is_sharded, local_shard, sharded_like, unsharded
from steadytrain.distributed.ranks import Ranks
from steadytrain.errors import InputError, describe
from steadytrain.recipe import Recipe
from steadytrain.stability.precision import widen_as_stored
from steadytrain.store.model_state import (
    left_out,
    load_stored_state,
    refuse_other_base,
    stored_state,
)
from steadytrain.store.run_folder import RunFolder
from steadytrain.store.weights import Weights, base_fields, stored_base
from steadytrain.training.progress import Progress
from steadytrain.training.step import RecipeStepper

log = logging.getLogger(__name__)

Part = TypeVar("Part")

# What has happened is not undone with the weights. The guard restores part of its own state.
_SURVIVES_ROLLBACK = ("guard", "recorder", "unreadable", "rescues")


class Checkpointer:
    """Every rank calls it. The main rank writes, in a thread, while training goes on."""

    def __init__(self, recipe: Recipe[Any], folder: RunFolder, ranks: Ranks) -> None:
        """Reads the newest checkpoint, if there is one, and gives the recipe its assets."""
        self._recipe, self._config, self._ranks = recipe, recipe.config, ranks
        self._folder, self._checkpoints = folder, folder.checkpoints
        self._parts: dict[str, Any] = {}
        self._copies = HostCopies(ranks.is_main)
        self._write: futures.Future[None] | None = None
        self._saved_step = ranks.share(self._checkpoints.newest_intact() if ranks.is_main else None)
        self._resumed = self._checkpoints.load(self._saved_step) if self._saved_step else {}
        if ranks.is_main:
            self._checkpoints.set_aside_after(self._saved_step or 0)
        recipe.assets = self._resumed.get("assets") or recipe.assets
        if base := stored_base(self._resumed):
            refuse_other_base(base, recipe.frozen_base())
        self.progress = self.track("progress", Progress(recipe.config))

    def track(self, name: str, part: Part) -> Part:
        """Store the `state_dict` of `part` in checkpoints. A resumed run restores it now."""
        self._parts[name] = part
        if name in self._resumed:
            self._restore(name, self._resumed.pop(name))
        return part

    def track_stepper(self, stepper: RecipeStepper) -> None:
        """Call it last, after the model's own state is restored."""
        self._stepper, self._policy = stepper, stepper.guard.policy
        self.track("optimizer", stepper.optimizers)
        self.track("optimizer_shared", stepper.optimizers.shared_state)
        self.track("ema", stepper.ema)
        self.track("rescues", stepper.rescues)
        self.track("guard", stepper.guard)
        self._policy.allow_rollbacks(self._ranks.share(self._checkpoints.path(0).is_dir()))
        split_state(self._state())  # what cannot be stored should fail now

    def save(self, prune: bool = True, is_damaged: bool = False) -> None:
        """Returns once the state is copied to the host. `finish_write` waits for the files."""
        self.finish_write()
        step, before, after_write = self.progress.step, self._saved_step, self._cleanup(prune)
        if step == before and not is_damaged:
            return after_write() if self._ranks.is_main else None
        with self._copies as copy:
            state, weights = self._state(), self._weights(copy)
            copies = {id(tensor): copy(tensor) for tensor in split_state(state)[1].values()}
        self._saved_step = before if is_damaged else step
        if not self._ranks.is_main:
            return None
        state = deepcopy(state | {"assets": weights.assets} | base_fields(weights.base), copies)

        def write() -> None:
            try:
                self._checkpoints.save(step, weights, state, is_damaged)
            except BaseException:
                self._saved_step = before
                raise
            if step and not is_damaged:
                after_write()

        thread = futures.ThreadPoolExecutor(1, "steadytrain-checkpoint")
        self._write = thread.submit(write)
        return thread.shutdown(wait=False)

    def finish_write(self, waits: bool = True) -> None:
        """Raises the failure of the last write."""
        if self._write and (waits or self._write.done()):
            futures.wait([self._write])
            write, self._write = self._write, None
            write.result()

    def end_write(self, on_all_ranks: bool = False) -> None:
        """For a run that is ending anyway. A failed write is logged, and can be made again."""
        try:
            self.finish_write()
        except Exception as failure:
            log.warning("The last checkpoint could not be written: %s", describe(failure))
        if on_all_ranks and self._stepper.model.is_sharded:  # all must agree on whether to gather
            self._saved_step = self._ranks.share(self._saved_step)

    def save_start(self) -> None:
        """Under `heal`, so that a blow-up can be undone before there is any other checkpoint."""
        if self._ranks.is_main:
            self._checkpoints.remove_start()  # that of a launch which left no checkpoint
        if is_wanted := bool(self._config.stability.heal and self._config.stability.max_rollbacks):
            self.save()
        self._policy.allow_rollbacks(has_start=is_wanted)

    def save_after(self, error: BaseException, is_half_updated: bool) -> None:
        """Save the last good step, if it can be had."""
        step, model = self.progress.step, self._stepper.model
        self.end_write(on_all_ranks := error is self._ranks.shared_failure)
        if step == (self._saved_step or 0) and not is_half_updated:
            return
        if model.is_sharded and not on_all_ranks:
            log.warning("Step %d cannot be saved, because other ranks hold parts of it.", step)
            return
        if not (model.is_sharded or self._ranks.is_main):
            return
        self._parts["hooks"].drop_unstorable()
        trained = (unsharded(p.detach()) for p in model.module.parameters() if p.requires_grad)
        is_damaged = is_half_updated or not all(weight.isfinite().all() for weight in trained)
        self.save(prune=False, is_damaged=is_damaged)
        self.finish_write()
        if is_damaged:
            log.warning(
                "The weights are half updated or not finite, so they are saved as "
                "checkpoints/damaged-step-%08d. Resuming goes on after step %d.",
                *(step, self._saved_step or 0),
            )
        else:
            log.info("Saved step %d.", step)

    def save_final_weights(self) -> None:
        self.finish_write()  # the copies' memory is used again
        with self._copies as copy:
            weights = self._weights(copy)
        if self._ranks.is_main:
            weights.save(self._folder.path)
            self._checkpoints.link(self.progress.best_step)
            self._checkpoints.remove_start()

    def roll_back(self, target: int, counts_epochs: bool) -> bool:
        """Restore a checkpoint, unless it is damaged. The data and the clock do not go back."""
        futures.wait([self._write] if self._write else [])
        if not self._ranks.share(self._ranks.is_main and self._checkpoints.is_intact(target)):
            self._policy.forget_checkpoint(target)
            return False
        stored, spent = self._checkpoints.load(target), shallow_copy(self.progress)
        for name in self._parts:
            if name in stored and name not in _SURVIVES_ROLLBACK:
                self._restore(name, stored[name])
        self._stepper.guard.note_rollback(stored["guard"])
        self.progress.go_on_from(spent, counts_epochs)
        self._saved_step = target
        if self._ranks.is_main:
            self._checkpoints.remove_after(target)
        return True

    def _state(self) -> dict[str, Any]:
        return {
            name: stored_state(part) if isinstance(part, nn.Module) else part.state_dict()
            for name, part in self._parts.items()
        }

    def _restore(self, name: str, state: dict[str, Any]) -> None:
        part = self._parts[name]
        try:
            if isinstance(part, nn.Module):
                widen_as_stored(part, state)
                now = part.state_dict()
                load_stored_state(part, {k: sharded_like(t, now.get(k)) for k, t in state.items()})
            else:
                part.load_state_dict(state)
        except (RuntimeError, KeyError) as error:
            raise InputError(f"The checkpoint's {name} does not fit this run: {error}") from None

    def _weights(self, copy: "HostCopies") -> Weights:
        """The weights for inference. Shards go to the host one by one, to spare each device."""
        model = self._stepper.model
        weights, tensors = model.inference_weights, {}
        if model.is_sharded:
            base, empty = left_out(model.module), dict(model.plain.named_parameters())
            weights = {
                name: empty[name] if name in base else copy(weights.get(name, parameter))
                for name, parameter in model.module.named_parameters()
            }
        if self._ranks.is_main or not model.is_sharded:
            with model.gathered(weights, shares_buffers=False) as whole:
                tensors = {name: copy(tensor) for name, tensor in stored_state(whole).items()}
        return Weights.of(self._recipe, model.module, tensors)

    def _cleanup(self, prune: bool) -> Callable[[], None]:
        """What follows a write. It is decided now, since training will have gone on by then."""
        best_step, targets = self.progress.best_step, self._policy.steps_to_keep
        kept = [*self.progress.best_steps, *self.progress.previewed, *targets]
        # No sooner than the checkpoint, or a resumed run would have a cure too early.
        healed = self._config.model_copy(deep=True) if self._stepper.guard.cures else None

        def clean_up() -> None:
            self._checkpoints.link(best_step)
            if prune:
                best_then = (best for t in targets for best in self._checkpoints.best_steps_at(t))
                self._checkpoints.prune(self._config.checkpoint.keep, [*kept, *best_then])
            if healed:
                self._folder.write_config(healed)

        return clean_up


class HostCopies:
    """Copies tensors to the main rank's CPU, whole, and each once however often it is asked for.

    The memory serves the next save again: new pages would take several times as long as the copy.
    """

    def __init__(self, is_main: bool) -> None:
        self._is_main = is_main
        self._copies: dict[Any, Tensor] = {}
        self._used: list[Tensor] = []
        self._spare: dict[Any, list[Tensor]] = defaultdict(list)

    def __enter__(self) -> "HostCopies":
        """Only when nothing reads the earlier copies any more."""
        while self._used:
            copy = self._used.pop()
            self._spare[copy.shape, copy.dtype].append(copy)
        return self

    def __exit__(self, *exception: object) -> None:
        self._copies.clear()
        self._spare.clear()

    def __call__(self, tensor: Tensor) -> Tensor:
        """Every rank calls it for each shard. One at a time, so no device holds the whole state."""
        tensor = tensor.detach()
        if not (self._is_main or is_sharded(tensor)):
            return torch.empty(0)
        if (key := _identity(tensor)) not in self._copies:
            whole = unsharded(tensor)
            copy = self._memory_for(whole).copy_(whole) if self._is_main else torch.empty(0)
            self._copies[key] = self._copies[_identity(copy)] = copy
        return self._copies[key]

    def _memory_for(self, tensor: Tensor) -> Tensor:
        spare = self._spare[tensor.shape, tensor.dtype]
        self._used.append(spare.pop() if spare else torch.empty(tensor.shape, dtype=tensor.dtype))
        return self._used[-1]


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    """Not the address, which empty shards share: all ranks must agree on what they gather."""
    local = local_shard(tensor)
    place = local.untyped_storage(), local.storage_offset(), local.stride()
    return *place, tensor.shape, tensor.dtype
