"""Notice a model that ignores its input, and has only learnt what the targets are like.

Its loss falls, and every step is finite. But the loss is as low with another sample's target.
"""

import math
from typing import Any

import numpy as np
from torch import nn

from steadytrain._util.seeding import sample_rng
from steadytrain.batching.dataset import Batch, Dataset
from steadytrain.batching.loading import RankBatch
from steadytrain.batching.order import Split
from steadytrain.errors import InputError
from steadytrain.recipe import Recipe
from steadytrain.schema import Config
from steadytrain.training.progress import Progress
from steadytrain.training.step import guarded_losses

_PAIRS, _LEAST_PAIRS = 8, 3
# In a model that has begun to learn, another sample's target costs 30% more and upwards.
_LEAST_GAP = 0.1
# Every new model ignores its input at first.
_FIRST_STEP, _FIRST_SHARE, _LAST_SHARE = 400, 0.1, 0.25


class CollapseWatch:
    """It checks once the warm-up is well over, and then at each validation."""

    def __init__(self, recipe: Recipe[Any], train: Split) -> None:
        self._recipe, self._train = recipe, train
        self.applies = type(train.dataset).with_swapped_targets is not Dataset.with_swapped_targets
        self.has_used_input = False
        self.reason: str | None = None
        """The evidence, while the model ignores its input."""
        self.is_rescued = False
        """The batches then stay easy: augmentation that came back could undo the rescue."""
        self._is_checked = False

    def is_due(self, progress: Progress) -> bool:
        validates = bool(progress.unreported and progress.unreported["validates"])
        return _has_had_time(self._recipe.config, progress) and (validates or not self._is_checked)

    def losses(self, model: nn.Module) -> tuple[float, float] | None:
        """The mean loss of some training samples, with their own targets and with each other's."""
        dataset, totals, count = self._train.dataset, np.zeros(3), 0
        for pair in self._pairs():
            rngs = [sample_rng(0, None, index) for index in pair]
            try:
                if (swapped := dataset.with_swapped_targets(pair[0], pair[1], rngs)) is None:
                    continue
                own = dataset.batch(pair, rngs, training=False)
            except InputError:  # training meets the sample too, and names it
                continue
            sums = [self._loss(model, own), self._loss(model, swapped), sum(own.sample_weights())]
            if all(map(math.isfinite, sums)):
                totals, count = totals + sums, count + 1
            if count == _PAIRS:
                break
        return (totals[0] / totals[2], totals[1] / totals[2]) if count >= _LEAST_PAIRS else None

    def note(self, losses: tuple[float, float] | None) -> bool:
        """Return whether this shows a new collapse."""
        self._is_checked = True
        if losses is None:
            return False
        own, swapped = losses
        if swapped - own > _LEAST_GAP * abs(own):
            self.has_used_input, self.reason = True, None
            return False
        is_new = self.reason is None
        self.reason = (
            f"the model ignores its {self._train.dataset.input_name}: its loss is {own:.3g}, and "
            f"{swapped:.3g} with another sample's target"
        )
        return is_new

    def eased(self, batch: RankBatch) -> RankBatch:
        return batch._replace(micro_batches=[*map(self._train.dataset.eased, batch.micro_batches)])

    def describe(self, lr: float) -> str | None:
        """The collapse and what to change, if there is one."""
        if not self.reason:
            return None
        heal = "" if self._recipe.config.stability.heal else ", or set stability.heal=true"
        return (
            f"Training has collapsed, and {self.reason}. Check that each target belongs to its "
            f"{self._train.dataset.input_name}. Then start a new run with optim.lr="
            f"{self._recipe.lr_after_collapse(lr):.2g} and less augmentation{heal}."
        )

    def state_dict(self) -> dict[str, Any]:
        names = "has_used_input", "reason", "is_rescued", "_is_checked"
        return {name: vars(self)[name] for name in names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _pairs(self) -> list[list[int]]:
        """Each of one length, which would give the target away. They span the usual lengths."""
        indices, sizes = self._train.indices, self._train.dataset.sizes
        if len(indices) < 2:
            return []
        ordered = indices if sizes is None else indices[np.argsort(sizes[indices], kind="stable")]
        places = np.unique(np.linspace(0.1, 0.9, 4 * _PAIRS) * (len(ordered) - 1) // 2 * 2)
        shuffled = np.random.default_rng(0).permutation(places.astype(int))
        return [ordered[place : place + 2].tolist() for place in shuffled]

    def _loss(self, model: nn.Module, batch: Batch) -> float:
        """One sample at a time, since two may be more than a training batch holds."""
        device, total = next(model.parameters()).device, 0.0
        for row in range(len(batch)):
            losses = guarded_losses(self._recipe, model, batch.select([row]).to(device))
            is_zeroed = losses.zeroed is not None and losses.zeroed.any()
            total += math.nan if is_zeroed else float(losses.values.sum())
        return total


def _has_had_time(config: Config, progress: Progress) -> bool:
    schedule, share = config.schedule, progress.share_done()
    if schedule.warmup_steps is None:
        is_warm = progress.share_of_schedule() >= 2 * schedule.warmup
    else:
        is_warm = progress.step >= 2 * schedule.warmup_steps
    is_late = share >= _LAST_SHARE or (is_warm and share >= _FIRST_SHARE)
    return is_late and progress.step >= _FIRST_STEP + (config.optim.freeze_steps or 0)
