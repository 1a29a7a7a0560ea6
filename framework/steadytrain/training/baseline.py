"""Measure the model at the start and at the end in the same way, to tell whether it has learnt."""

import math
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any, Literal

from torch import nn

from steadytrain.batching.loading import Filler, Loader, Position
from steadytrain.batching.order import Split
from steadytrain.distributed.parallel_model import ParallelModel
from steadytrain.doctor.headroom import AttentionLogits
from steadytrain.guard.blow_ups import BlowUpWatch
from steadytrain.guard.tally import LossTally
from steadytrain.recipe import Recipe
from steadytrain.recipe_loss import add_samples, batch_loss, guarded_losses
from steadytrain.seeding import random_state_kept, seed_all
from steadytrain.stability.buffers import BufferSnapshot
from steadytrain.stability.precision import inference

Outcome = Literal["learned", "no_progress", "diverged"]

_BATCHES = 2
_UNCHANGED, _BETTER = 1e-4, 0.01  # as shares of the first loss


class Baseline:
    """The first training batches, with fixed draws: only the weights differ between the two."""

    def __init__(
        self, recipe: Recipe[Any], model: ParallelModel, loader: Loader, split: Split
    ) -> None:
        self._recipe, self._model, self._split = recipe, model, split
        self._loader = replace(loader, workers=0)
        self.loss: float | None = None
        self.max_logit: float | None = None
        self._last: float | None = None
        self._has_ended = False

    def measure_start(self) -> None:
        loss, self.max_logit = self._measure()
        self.loss = loss if loss is not None and math.isfinite(loss) else None

    def measure_end(self) -> None:
        self._has_ended = True
        self._last = None if self.loss is None else self._measure()[0]

    def outcome(self, watch: BlowUpWatch) -> Outcome:
        """A run that had to stop before `measure_end` is judged by its training losses."""
        first, last = self.loss, self._last
        if watch.standing or (last is not None and not math.isfinite(last)):
            return "diverged"
        if first is not None and last is not None:
            if abs(last - first) <= _UNCHANGED * abs(first):
                return "no_progress"
            if first - last > _BETTER * abs(first):
                return "learned"
        # Two batches can mislead about a slow fine-tune, and release 0.1.0 did not measure them.
        is_unknown = self._has_ended and first is None
        return "learned" if watch.has_improved() or is_unknown else "no_progress"

    def state_dict(self) -> dict[str, Any]:
        return {"loss": self.loss, "max_logit": self.max_logit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss, self.max_logit = state["loss"], state["max_logit"]

    def _measure(self) -> tuple[float | None, float | None]:
        """The mean loss, which is NaN if none is finite, and the largest attention logit."""
        tally, logits = LossTally(), AttentionLogits([])
        with self._model.gathered() as model, random_state_kept(self._model.device):
            buffers = BufferSnapshot(model)
            try:
                with logits:
                    self._add_losses(model, tally)
            except Exception:  # the steps themselves meet it again, and name the sample
                tally = LossTally()
            finally:
                buffers.restore()
        tallies, peaks = zip(*self._model.ranks.gather([vars(tally), logits.largest]), strict=True)
        finite = [peak for peak in peaks if peak is not None and math.isfinite(peak)]
        merged = LossTally.merged(tallies)
        loss = merged.means().get("loss", math.nan if merged.non_finite else None)
        return loss, max(finite, default=None)

    def _add_losses(self, model: nn.Module, tally: LossTally) -> None:
        device, precision = self._model.device, self._recipe.config.trainer.chosen_precision
        with closing(self._loader.for_training(self._split, Position())) as batches:
            for number, rank_batch in enumerate(islice(batches, _BATCHES)):
                seed_all(number, device)
                for batch in rank_batch.micro_batches:
                    with inference(device, precision):
                        losses = guarded_losses(self._recipe, model, batch)
                    values, metric_names = batch_loss(batch, losses)
                    if not isinstance(batch, Filler):
                        add_samples(tally, batch, metric_names, values.cpu().numpy())
