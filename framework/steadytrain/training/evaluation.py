"""Score a model on a split."""

import logging
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain._util.files import write_records
from steadytrain._util.seeding import random_state_kept
from steadytrain._util.signals import interruptible, stop_if_signalled
from steadytrain.batching.dataset import Batch
from steadytrain.batching.loading import Loader, Position
from steadytrain.batching.order import Split
from steadytrain.batching.problems import too_many_unreadable
from steadytrain.distributed.parallel_model import ParallelModel
from steadytrain.distributed.ranks import ALONE, Ranks
from steadytrain.doctor.probes.headroom import AttentionLogits, HeadroomWatch
from steadytrain.errors import abridge, is_out_of_memory, suggest, warnings_hidden
from steadytrain.guard.step import LossTally
from steadytrain.recipe import Losses, Recipe
from steadytrain.recipe_extras import Scores
from steadytrain.stability.buffers import BufferSnapshot
from steadytrain.stability.precision import evaluating, inference
from steadytrain.store.run_folder import RunFolder, results_file
from steadytrain.training.failures import advising_on_memory
from steadytrain.training.step import batch_loss, guarded_losses

log = logging.getLogger(__name__)

T = TypeVar("T")


def evaluate(
    recipe: Recipe[Any],
    model: nn.Module,
    loader: Loader,
    split: Split,
    name: str,
    ranks: Ranks = ALONE,
    most_decoded: int | None = None,
) -> Scores:
    """Call it inside `evaluating`. The metrics' names start with the split's."""
    decoded = _spread(split.indices, most_decoded)
    tally, batches, problems = LossTally(), [], []
    with ranks.together(), closing(loader.for_evaluation(split)) as rank_batches:
        stop_if_signalled()
        for rank_batch in rank_batches:
            problems += rank_batch.unreadable
            batches.append(list[dict[str, Any]]())
            for batch in rank_batch.micro_batches:
                with advising_on_memory(recipe, name, batch):
                    losses = guarded_losses(recipe, model, batch)
                    batches[-1] += losses.records or _decode(recipe, model, batch, losses, decoded)
                kept = batch_loss(batch, losses)
                tally.add_batch(kept, kept.values.cpu().numpy())
            stop_if_signalled()
        of_model: dict[str, float] = {}
        if ranks.is_main:
            with interruptible():  # it may sample for minutes
                of_model = recipe.score_model(model, split.dataset, split.indices)
    parts = ranks.gather([vars(tally), batches, problems, of_model])
    with ranks.together():
        return _scores(recipe, parts, split, name, decoded)


def _spread(indices: np.ndarray, most: int | None) -> set[int] | None:
    """From across the data, which may be in order of speaker. None stands for all."""
    if most is None or most >= len(indices):
        return None
    return set(indices[np.linspace(0, len(indices) - 1, most).round().astype(int)].tolist())


def _decode(
    recipe: Recipe[Any], model: nn.Module, batch: Batch, losses: Losses, wanted: set[int] | None
) -> list[dict[str, Any]]:
    if wanted is None or (wanted and batch.indices is None):
        return recipe.decode_records(model, batch, losses.outputs)
    rows = [row for row, index in enumerate(batch.indices or ()) if index in wanted]
    outputs = {key: tensor[rows] for key, tensor in losses.outputs.items()}
    return recipe.decode_records(model, batch.select(rows), outputs) if rows else []


def _scores(
    recipe: Recipe[Any], parts: list[Any], split: Split, name: str, decoded: set[int] | None
) -> Scores:
    """From each rank's part."""
    tallies, batches_by_rank, problems_by_rank, of_model = zip(*parts, strict=True)
    samples, unreadable = LossTally.merged(tallies), list(chain(*problems_by_rank))
    limit = recipe.config.data.max_unreadable
    if error := too_many_unreadable(unreadable, len(split.indices), limit, name):
        raise error
    turns = zip_longest(*batches_by_rank, fillvalue=[])  # in the order of a single process
    records = [record for turn in turns for batch in turn for record in batch]
    is_skipped = decoded == set() and not records
    scores = Scores() if is_skipped else recipe.score(records)
    metrics = scores.metrics | of_model[0] | samples.means()
    if decoded and 0 < len(records) < len(split.indices):
        metrics["decoded_samples"] = len(records)
    if "loss" in metrics and recipe.monitor not in metrics and not is_skipped:
        advice = suggest(recipe.monitor, metrics)
        log.warning("The recipe's monitor is no metric, so no checkpoint is best. %s", advice)
    uncounted = {"zeroed": samples.zeroed, "non_finite": samples.non_finite}
    for kind, ids in (uncounted | {"unreadable": unreadable}).items():
        if ids:
            metrics[f"{kind}_samples"] = len(ids)
            log.warning(
                "%s/loss leaves out %d %s samples: %s",
                name,
                len(ids),
                kind.replace("_", "-"),
                abridge(ids),
            )
    notes = scores.notes | ({"data": "trained on"} if split.is_trained_on else {})
    return replace(
        scores,
        metrics={f"{name}/{key}": value for key, value in metrics.items()},
        intervals={f"{name}/{key}": bounds for key, bounds in scores.intervals.items()},
        notes={f"{name}/{key}": note for key, note in notes.items()},
    )


class Evaluator:
    """Scores a run's model as inference will use it, and remembers the latest results."""

    def __init__(
        self,
        recipe: Recipe[Any],
        model: ParallelModel,
        loader: Loader,
        splits: dict[str, Split],
        folder: RunFolder,
    ) -> None:
        self._recipe, self._model = recipe, model
        self._loader, self.splits, self._folder = loader, splits, folder
        self._ranks, self._precision = model.ranks, recipe.config.trainer.chosen_precision
        self._watch = HeadroomWatch(model.module, model.is_sharded)
        self.scores: dict[str, Scores] = {}
        self.scored_step: int | None = None
        """The step whose weights gave `scores`."""
        self.preview: Path | None = None

    def score(self, name: str, step: int, decodes: bool = True) -> Scores:
        with self._for_inference() as model:
            scores = self._evaluate(model, self.splits[name], name, decodes)
            with self._ranks.together():
                if self._ranks.is_main:
                    self._store(name, scores, model, step)
        if decodes:
            self.scores[name], self.scored_step = scores, step
        return scores

    def score_start(self, stride: int) -> dict[str, float]:
        """The metrics before training, of one in `stride` validation samples. Nothing changes.

        The first real validation meets any fault again, and reports it with a checkpoint saved.
        """
        with (
            self._leaving_no_trace(),
            warnings_hidden(),
            self._for_inference() as model,
            suppress(Exception),
        ):
            split = replace(self.splits["valid"], indices=self.splits["valid"].indices[::stride])
            return self._evaluate(model, split, "valid", decodes=True).metrics
        return {}

    def try_preview(self) -> None:
        """Only a lack of memory is raised. Other faults are met again, with a checkpoint saved."""
        if not self._recipe.has("preview"):
            return
        with (
            self._leaving_no_trace(),
            warnings_hidden(),
            self._for_inference() as model,
            self._ranks.together(),
            tempfile.TemporaryDirectory() as scratch,
            advising_on_memory(self._recipe, "preview"),
        ):
            try:
                if self._ranks.is_main:
                    self._recipe.try_preview(model, Path(scratch, "step-00000000"))
            except Exception as error:
                if is_out_of_memory(error):
                    raise

    def measure(self, measure: Callable[[nn.Module], T]) -> T:
        """Give the main rank's result to all. Nothing changes."""
        with (
            self._leaving_no_trace(),
            warnings_hidden(),
            self._for_inference() as model,
            self._ranks.together(),
        ):
            result = measure(model)
        return self._ranks.share(result)

    def first_logit(self) -> float | None:
        """The largest attention logit on the first training batch."""
        logits, loader = AttentionLogits([]), replace(self._loader, workers=0)
        with (
            self._leaving_no_trace(),
            self._for_inference() as model,
            suppress(Exception),  # the first step meets it again, and names the sample
            closing(loader.for_training(self.splits["train"], Position())) as batches,
        ):
            for batch in next(batches).micro_batches[:1]:
                with logits:
                    guarded_losses(self._recipe, model, batch)
        peaks = [peak for peak in self._ranks.gather(logits.largest) if peak is not None]
        return max(filter(math.isfinite, peaks), default=None)

    @torch.no_grad()
    def use_weights(self, tensors: Mapping[str, Tensor], with_buffers: bool) -> None:
        """Call it only once training is over, as buffers are changed in the model itself."""
        model, self.scored_step = self._model, None
        model.inference_weights = {name: t.to(model.device) for name, t in tensors.items()}
        for name, buffer in model.module.named_buffers() if with_buffers else ():
            buffer.copy_(tensors.get(name, buffer))

    def headroom(
        self, batch: Batch, step: int, is_last: bool, first_logit: float | None
    ) -> dict[str, float]:
        """Called at each step that is logged; measures at about every `watch_every` steps."""
        config = self._recipe.config
        every = config.doctor.watch_every
        if every is None or not (is_last or step % every < config.trainer.log_every):
            return {}
        forward = partial(guarded_losses, self._recipe, self._model.module, batch)
        with inference(self._model.device, self._precision):
            return self._watch.measure(partial(self._model.run_eagerly, forward), step, first_logit)

    @contextmanager
    def _for_inference(self) -> Iterator[nn.Module]:
        with (
            self._model.gathered(self._model.inference_weights) as model,
            evaluating(model, self._model.device, self._precision),
        ):
            yield model

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        buffers = BufferSnapshot(self._model.plain)
        try:
            with random_state_kept(self._model.device):
                yield
        finally:
            buffers.restore()

    def _evaluate(self, model: nn.Module, split: Split, name: str, decodes: bool) -> Scores:
        limit = self._recipe.config.trainer.decode_samples if name == "valid" else None
        limit = limit if decodes else 0
        return evaluate(self._recipe, model, self._loader, split, name, self._ranks, limit)

    def _store(self, name: str, scores: Scores, model: nn.Module, step: int) -> None:
        if scores.records:
            write_records(scores.records, self._folder.results / results_file(name))
        if name == "valid":
            self._folder.previews.mkdir(exist_ok=True)
            with interruptible(), advising_on_memory(self._recipe, "preview"):
                self.preview = self._recipe.preview(
                    model, self._folder.previews / f"step-{step:08d}"
                )
            if not any(self._folder.previews.iterdir()):
                self._folder.previews.rmdir()
