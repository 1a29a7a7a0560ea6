"""Ending a run before its limit: early stopping, and a hook's request."""

from collections.abc import Mapping
from typing import Any

from steadytrain.config.changes import changes
from steadytrain.recipe import Recipe
from steadytrain.schema import Config
from steadytrain.training.progress import Progress

_DECIDE_THE_END = ["hooks", "trainer.early_stopping"]
_DECIDE_THE_END += ["trainer.max_steps", "trainer.max_epochs", "trainer.max_minutes"]


def stop_if_stalled(progress: Progress, metrics: Mapping[str, float], recipe: Recipe[Any]) -> None:
    """After each validation. One that lacks the monitored metric does not count."""
    config, name = recipe.config.trainer.early_stopping, f"valid/{recipe.monitor}"
    if name not in metrics:
        return
    score = -metrics[name] if recipe.higher_is_better else metrics[name]
    if progress.score_to_beat is None or score < progress.score_to_beat - config.min_delta:
        progress.score_to_beat, progress.stalled = score, 0
        return
    progress.stalled += 1
    is_due = config.patience and progress.stalled >= config.patience
    if is_due and not progress.is_over(recipe.config.trainer):
        progress.stopped = f"{name} has not improved in {progress.stalled} validations"


def stop_still_holds(stored: Mapping[str, Any], config: Config) -> bool:
    """A run that stopped early goes on only if a key that decides its end has changed."""
    return not changes(stored, config, _DECIDE_THE_END)
