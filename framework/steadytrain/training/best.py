"""Which validations were best, when to stop early, and which checkpoints make the final weights."""

import logging
import math
import sys
from collections.abc import Mapping
from typing import Any

from steadytrain.config.changes import changes
from steadytrain.recipe import Recipe
from steadytrain.recipe_extras import Scores
from steadytrain.schema import Config
from steadytrain.store.checkpoints import Checkpoints
from steadytrain.training.progress import Progress

log = logging.getLogger(__name__)

_NO_BETTER_THAN_CHANCE = sys.float_info.max
_PICK_HELD_OUT = ("data.train", "data.root", "data.valid_share", "data.split_seed", "data.hold_out")
_DECIDE_THE_END = ["hooks", "trainer.early_stopping"]
_DECIDE_THE_END += ["trainer.max_steps", "trainer.max_epochs", "trainer.max_minutes"]


def note_validation(progress: Progress, scores: Scores, recipe: Recipe[Any]) -> None:
    """A validation counts if it has the monitored metric and, unless that is the loss, output."""
    config, name, metrics = recipe.config, f"valid/{recipe.monitor}", scores.metrics
    if name not in metrics or (scores.is_empty and recipe.monitor != "loss"):
        return
    score, stopping = metrics[name] * (-1) ** recipe.higher_is_better, config.trainer.early_stopping
    entry = [score, metrics.get("valid/loss", math.nan)]  # the loss breaks error rates' ties
    chance = recipe.score_by_chance(scores)
    if chance is not None and score >= chance * (-1) ** recipe.higher_is_better:
        entry[0] = _NO_BETTER_THAN_CHANCE  # or the model that says the least would win
    competes = progress.ranks_steps or config.checkpoint.average_best or stopping.patience
    if competes and all(map(math.isfinite, entry)) and progress.step not in progress.best_steps:
        progress.best = sorted([*progress.best, [entry, progress.step]])
        del progress.best[config.checkpoint.average_best or 1 :]

    if progress.score_to_beat is None or score < progress.score_to_beat - stopping.min_delta:
        progress.score_to_beat, progress.stalled = score, 0
        return
    progress.stalled += 1
    if stopping.patience and progress.stalled >= stopping.patience and not progress.is_over():
        progress.stopped = f"{name} has not improved in {progress.stalled} validations"


def stop_still_holds(stored: Mapping[str, Any], config: Config) -> bool:
    """A run that stopped early goes on only if a key that decides its end has changed."""
    return not changes(stored, config, _DECIDE_THE_END)


def review_best(
    progress: Progress, config: Config, checkpoints: Checkpoints, fingerprint: str
) -> None:
    """After a resume or a rollback. Scores compete only if they measure the same thing."""
    progress.best = [entry for entry in progress.best if checkpoints.path(entry[1]).is_dir()]
    keys, reason = [*config.changes_scores, "trainer.decode_samples"], ""
    if not (progress.best_data and fingerprint):
        keys += ["data.valid", *(() if config.data.valid else _PICK_HELD_OUT)]
    elif progress.best_data != fingerprint:
        reason = "the validation data has changed"
    if progress.best and (
        reason := changes(checkpoints.config(progress.step), config, keys) or reason
    ):
        log.warning("Earlier scores no longer compete for best, because %s.", reason)
        progress.best, progress.score_to_beat = [], None
    progress.best_data = fingerprint


def steps_to_average(progress: Progress, config: Config, checkpoints: Checkpoints) -> list[int]:
    """The checkpoints whose mean becomes the final weights. Empty for the last step's weights."""
    count = config.checkpoint.average_best or 0
    if not count and config.trainer.early_stopping.patience:
        count = int(progress.best_steps[:1] != [progress.step])
    if steps := list(filter(checkpoints.is_intact, sorted(progress.best_steps[:count]))):
        action = "Averaging the checkpoints of steps" if count > 1 else "Using the best step,"
        log.info("%s %s", action, ", ".join(map(str, steps)))
        if len(steps) < count:
            log.warning("Those are fewer than %d. Lower trainer.validate_every.", count)
    return steps
