"""Score a trained model on its validation and test data, or on other data."""

import json
import logging
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadytrain.cli.options import add_force, path_argument
from steadytrain.errors import InputError, is_out_of_memory, printable
from steadytrain.outputs import Outputs

if TYPE_CHECKING:
    from steadytrain.batching.dataset import SplitName

log = logging.getLogger(__name__)

Records = list[dict[str, Any]]


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  steadytrain eval runs/mine data.test=other.jsonl"
    parser.add_argument(
        "run", type=path_argument, metavar="RUN", help="a run, checkpoint or export"
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="with data.test or data.valid, only that is scored",
    )
    parser.add_argument("--json", action="store_true", help="print the metrics as one JSON object")
    parser.add_argument(
        "--out",
        type=path_argument,
        metavar="DIR",
        help="gets each sample's result; RUN/eval by default",
    )
    add_force(parser)


def run(args: Namespace) -> int:
    from steadytrain.batching.loading import Loader
    from steadytrain.batching.splits import load_splits
    from steadytrain.config.overrides import parse
    from steadytrain.failures import memory_advice
    from steadytrain.inference.trained_model import TrainedModel
    from steadytrain.metrics.files import finite
    from steadytrain.training.evaluation import evaluate

    trained = TrainedModel(args.run, args.overrides)
    config = trained.recipe.config
    given = {parse(text).key_or_group for text in args.overrides}
    both: list[SplitName] = ["valid", "test"]
    named = [name for name in both if f"data.{name}" in given and getattr(config.data, name)]
    splits = load_splits(trained.recipe, named or both)
    if not splits:
        raise InputError("There is no data to score. Set data.test.")
    accumulate, workers = config.trainer.accumulate, config.data.chosen_workers
    loader = Loader(config.seed, accumulate, workers, trained.device)
    out = args.out or (args.run if args.run.is_dir() else args.run.parent) / "eval"
    metrics: dict[str, float] = {}
    intervals: dict[str, tuple[float, float]] = {}
    results: dict[Path, Records] = {}
    for name, split in splits.items():
        try:
            split.dataset.prepare(trained.device)
            with trained.running():
                scores = evaluate(trained.recipe, trained.model, loader, split, name)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise memory_advice(error, config, trains=False) from None
        metrics, intervals = metrics | finite(scores.metrics), intervals | scores.intervals
        if scores.records:
            results[out / f"{name}.jsonl"] = scores.records
    if args.json:
        for key, (low, high) in intervals.items():
            metrics |= {f"{key}_low": low, f"{key}_high": high}
        print(json.dumps(metrics))
    else:
        notes = {key: "  (95%: {:.4f} to {:.4f})".format(*ends) for key, ends in intervals.items()}
        lines = [f"{key:<20} {round(v, 4)}{notes.get(key, '')}" for key, v in metrics.items()]
        print(printable("\n".join([*lines, "", *scores.examples]).rstrip()))
    outputs = Outputs(trained.input_paths(), args.force)
    try:
        _store(results, outputs)
    except OSError as error:
        message = f"Cannot write to {out}: {error.strerror}. Give another --out."
        if args.out:
            raise InputError(message) from None
        log.warning("%s", message)  # a run that is read-only can still be scored
    return 0


def _store(results: dict[Path, Records], outputs: Outputs) -> None:
    from steadytrain.storage import write_records

    for path, records in results.items():
        outputs.check(path, partial(_is_earlier_result, records))
    for path, records in results.items():
        write_records(records, path)
        log.info("Each sample's result: %s", path)


def _is_earlier_result(records: Records, file: Path) -> bool:
    """Each of its rows has the keys of ours. Training's own results have them too."""
    from steadytrain.store.run_folder import RunFolder

    folder = file.absolute().parent
    if (run := RunFolder(folder.parent)).results == folder and run.launches.exists():
        return False
    layouts = {tuple(record) for record in records}
    with file.open("rb") as lines:
        try:
            return all(
                type(row) is dict and tuple(row) in layouts for row in map(json.loads, lines)
            )
        except ValueError:  # it is not JSON
            return False
