"""Tell whether a run has learnt: by the recipe's own metric, against its value before training."""

import json
import logging
import math
from typing import Any, Literal

from steadytrain.config.changes import flatten
from steadytrain.guard.blow_ups import BlowUpWatch
from steadytrain.recipe import Recipe
from steadytrain.recipe_extras import Scores
from steadytrain.report.metrics import finite
from steadytrain.training.evaluation import Evaluator

log = logging.getLogger(__name__)

Outcome = Literal["learned", "no_progress", "worse", "diverged"]

# The least share of the first score that counts as a change: of all samples, and of only some.
_CHANGE, _ROUGH_CHANGE = 0.01, 0.1
_MANY, _SOME = 500, 100


class Baseline:
    """The validation before the first step, and the latest one."""

    def __init__(self, recipe: Recipe[Any], valid_fingerprint: str) -> None:
        self._recipe, self._monitor = recipe, f"valid/{recipe.monitor}"
        watched = tuple(f"{key}." for key in recipe.config.changes_scores)
        keys = [
            (k, v) for k, v in flatten(recipe.config.to_values()) if f"{k}.".startswith(watched)
        ]
        self._measure = json.dumps([valid_fingerprint, recipe.config.trainer.decode_samples, keys])
        self.before: dict[str, float] = {}
        """The validation metrics before training. Empty if the later ones measure other things."""
        self.max_logit: float | None = None
        """The largest attention logit before training."""
        self._latest: dict[str, float | None] = {}
        self.has_no_finite_loss, self._change = False, _CHANGE

    def measure(self, evaluator: Evaluator, is_warm_start: bool) -> None:
        """Validate before the first step."""
        # A new model is far from a trained one, which a part of a large validation set shows.
        samples = len(evaluator.splits["valid"].indices)
        is_whole = is_warm_start or self._recipe.frozen_base() or samples <= _MANY
        self.before = finite(evaluator.score_start(stride=1 if is_whole else samples // _SOME))
        self.max_logit, self._change = (
            evaluator.first_logit(),
            _CHANGE if is_whole else _ROUGH_CHANGE,
        )
        if self._monitor in self.before:
            log.info("Before training, %s is %.4g", self._monitor, self.before[self._monitor])

    def note_validation(self, scores: Scores) -> None:
        score, chance = scores.metrics.get(self._monitor), self._recipe.score_by_chance(scores)
        self.has_no_finite_loss = "valid/non_finite_samples" in scores.metrics and (
            "valid/loss" not in scores.metrics
        )
        if score is not None and math.isfinite(score):
            self._latest = {"score": score, "chance": chance, "is_empty": scores.is_empty}

    def outcome(self, watch: BlowUpWatch, has_collapsed: bool = False) -> Outcome:
        if watch.standing or self.has_no_finite_loss:
            return "diverged"
        if has_collapsed:
            return "no_progress"
        before, score = self.before.get(self._monitor), self._latest.get("score")
        if score is None:  # the run has stopped before its first validation
            is_by_loss = self._recipe.monitor == "loss"
            return "learned" if is_by_loss and watch.has_improved() else "no_progress"
        if before is None:
            return "learned" if self._beats_chance(score) else "no_progress"
        gain, least = self._gain(before, score), self._change * abs(before)
        if gain < -least:
            return "worse" if self._beats_chance(before) else "no_progress"
        # A slow fine-tune gains less than that, and then its training loss has to agree.
        has_gained = gain > least or (gain > 0 and watch.has_improved())
        return "learned" if has_gained and self._beats_chance(score) else "no_progress"

    def for_summary(self) -> dict[str, Any]:
        chance, is_empty = self._latest.get("chance"), bool(self._latest.get("is_empty"))
        return {"before_training": self.before, "chance": chance, "has_no_output": is_empty}

    def state_dict(self) -> dict[str, Any]:
        scores = {"measure": self._measure, "before": self.before, "latest": self._latest}
        return {"max_logit": self.max_logit, "change": self._change, **scores}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.max_logit = state["max_logit"]
        if state["measure"] == self._measure:
            self.before, self._latest = state["before"], state["latest"]
            self._change = state["change"]

    def _beats_chance(self, score: float) -> bool:
        chance = self._latest.get("chance")
        return chance is None or self._gain(chance, score) > 0

    def _gain(self, earlier: float, later: float) -> float:
        return later - earlier if self._recipe.higher_is_better else earlier - later
