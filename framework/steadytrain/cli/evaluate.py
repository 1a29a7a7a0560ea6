"""Score a trained model on its validation and test data, or on other data."""

import json
import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadytrain.errors import InputError
from steadytrain.reporting.logs import printable

if TYPE_CHECKING:
    from steadytrain.data.dataset import SplitName

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = (
        "example:\n  steadytrain eval runs/mine data.test=other.jsonl decoding.lm=a.arpa"
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="a run, checkpoint or export")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="with data.test or data.valid, only that is scored",
    )
    parser.add_argument("--json", action="store_true", help="print the metrics as one JSON object")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="gets each sample's result; RUN/eval by default"
    )


def run(args: Namespace) -> int:
    from steadytrain.config.overrides import parse
    from steadytrain.data.loading import Loader
    from steadytrain.reporting.metrics import finite
    from steadytrain.training.evaluation import evaluate
    from steadytrain.training.splits import load_splits
    from steadytrain.training.trained import TrainedModel

    trained = TrainedModel(args.run, args.overrides)
    config = trained.recipe.config
    given = {parse(text).key_or_group for text in args.overrides}
    both: list[SplitName] = ["valid", "test"]
    named = [name for name in both if f"data.{name}" in given and getattr(config.data, name)]
    splits = load_splits(trained.recipe, named or both)
    if not splits:
        raise InputError("There is no data to score. Set data.test.")
    loader = Loader(config.seed, config.trainer.accumulate, config.data.workers, trained.device)
    out = args.out or (args.run if args.run.is_dir() else args.run.parent) / "eval"
    metrics: dict[str, float] = {}
    intervals: dict[str, tuple[float, float]] = {}
    for name, split in splits.items():
        split.dataset.prepare(trained.device)
        with trained.running():
            scores = evaluate(trained.recipe, trained.model, loader, split, name)
        metrics, intervals = metrics | finite(scores.metrics), intervals | scores.intervals
        _store(scores.records, out / f"{name}.jsonl", is_asked_for=bool(args.out))
    if args.json:
        for key, (low, high) in intervals.items():
            metrics |= {f"{key}_low": low, f"{key}_high": high}
        print(json.dumps(metrics))
    else:
        notes = {key: "  (95%: {:.4f} to {:.4f})".format(*ends) for key, ends in intervals.items()}
        lines = [f"{key:<20} {round(v, 4)}{notes.get(key, '')}" for key, v in metrics.items()]
        print(printable("\n".join([*lines, "", *scores.examples]).rstrip()))
    return 0


def _store(records: list[dict[str, Any]], path: Path, is_asked_for: bool) -> None:
    from steadytrain.store.storage import write_records

    try:
        if records:
            write_records(records, path)
            log.info("Each sample's result: %s", path)
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror}. Give another --out."
        if is_asked_for:
            raise InputError(message) from None
        log.warning("%s", message)  # a run that is read-only can still be scored
