"""Score a model on a split."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.batching.dataset import SplitName
from steadytrain.batching.loading import Loader
from steadytrain.batching.order import Split
from steadytrain.distributed.parallel_model import ParallelModel
from steadytrain.distributed.ranks import ALONE, Ranks
from steadytrain.errors import abridge, suggest
from steadytrain.guard.counters import too_many_unreadable
from steadytrain.guard.tally import LossTally, sample_columns
from steadytrain.recipe import Recipe, Scores
from steadytrain.signals import interruptible, stop_if_signalled
from steadytrain.stability.backends import without_cudnn_attention
from steadytrain.stability.precision import Precision, inference
from steadytrain.storage import write_records
from steadytrain.store.run_folder import RunFolder
from steadytrain.training.out_of_memory import naming_lone_sample
from steadytrain.training.recipe_guards import guarded_losses

log = logging.getLogger(__name__)


@contextmanager
def evaluating(model: nn.Module, device: torch.device, precision: Precision) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}  # a frozen part stays frozen
    model.eval()
    try:
        with inference(device, precision), without_cudnn_attention():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def evaluate(
    recipe: Recipe[Any],
    model: nn.Module,
    loader: Loader,
    split: Split,
    name: SplitName,
    ranks: Ranks = ALONE,
) -> Scores:
    """Call it inside `evaluating`. The metrics' names start with the split's."""
    tally, batches, problems = LossTally(), [], []
    with ranks.together(), closing(loader.for_evaluation(split)) as loads:
        stop_if_signalled()
        for load in loads:
            problems += load.unreadable
            batches.append(list[dict[str, Any]]())
            for batch in load.micro_batches:
                with naming_lone_sample(batch, name):
                    losses = guarded_losses(recipe, model, batch)
                tally.add(batch, list(losses.metrics), sample_columns(batch, losses).cpu().numpy())
                batches[-1] += losses.records
            stop_if_signalled()
    parts = ranks.gather([vars(tally), batches, problems])
    with ranks.together():
        return _scores(recipe, parts, split, name)


def _scores(recipe: Recipe[Any], parts: list[Any], split: Split, name: SplitName) -> Scores:
    """From each rank's part."""
    tallies, batches_by_rank, problems_by_rank = zip(*parts, strict=True)
    samples, unreadable = LossTally.merged(tallies), list(chain(*problems_by_rank))
    limit = recipe.config.data.max_unreadable
    if error := too_many_unreadable(unreadable, len(split.indices), limit, name):
        raise error
    turns = zip_longest(*batches_by_rank, fillvalue=[])  # in the order of a single process
    records = [record for turn in turns for batch in turn for record in batch]
    scores = recipe.score(records)
    metrics = scores.metrics | samples.means()
    if "loss" in metrics and recipe.monitor not in metrics:
        advice = suggest(recipe.monitor, metrics)
        log.warning("The recipe's monitor is no metric, so no checkpoint is best. %s", advice)
    left_out = {"zeroed": samples.zeroed, "non_finite": samples.non_finite}
    for kind, ids in (left_out | {"unreadable": unreadable}).items():
        if ids:
            metrics[f"{kind}_samples"] = len(ids)
            log.warning(
                "%s/loss leaves out %d %s samples: %s",
                name,
                len(ids),
                kind.replace("_", "-"),
                abridge(ids),
            )
    return replace(
        scores,
        metrics={f"{name}/{key}": value for key, value in metrics.items()},
        intervals={f"{name}/{key}": bounds for key, bounds in scores.intervals.items()},
    )


@dataclass
class Evaluator:
    """Scores a run's model as inference will use it, and remembers the latest results."""

    recipe: Recipe[Any]
    placement: ParallelModel
    weights: Mapping[str, Tensor]
    """Those that inference uses in place of the model's own: an EMA, or an average."""
    loader: Loader
    splits: dict[SplitName, Split]
    folder: RunFolder
    scores: dict[SplitName, Scores] = field(default_factory=dict)
    preview: Path | None = None

    def __call__(self, name: SplitName, step: int) -> dict[str, float]:
        recipe, placement, split = self.recipe, self.placement, self.splits[name]
        with (
            placement.gathered(self.weights) as model,
            evaluating(model, placement.device, recipe.config.trainer.precision),
        ):
            self.scores[name] = evaluate(recipe, model, self.loader, split, name, placement.ranks)
            with placement.ranks.together():
                if placement.ranks.is_main:
                    self._store(name, model, step)
        return self.scores[name].metrics

    def _store(self, name: SplitName, model: nn.Module, step: int) -> None:
        if records := self.scores[name].records:
            write_records(records, self.folder.results / f"{name}.jsonl")
        if name == "valid":
            self.folder.previews.mkdir(exist_ok=True)
            with interruptible():
                self.preview = self.recipe.preview(model, self.folder.previews / f"step-{step:08d}")
            if not any(self.folder.previews.iterdir()):
                self.folder.previews.rmdir()
