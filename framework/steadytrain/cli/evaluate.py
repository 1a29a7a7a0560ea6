"""Score a trained model on its validation and test data, or on other data."""

import json
import logging
import os
import re
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadytrain._util.outputs import Outputs
from steadytrain.cli.model_options import load_with_options
from steadytrain.cli.options import RUN_OR_HUB_NAME, add_force, path_argument
from steadytrain.errors import InputError, is_out_of_memory, printable

if TYPE_CHECKING:
    from steadytrain.inference.trained_model import TrainedModel

log = logging.getLogger(__name__)

Records = list[dict[str, Any]]

_SUFFIX = re.compile(r"(?<=[^./])\.\w+(\.gz)?$")
_KEYS_OF_FIRST_RELEASE = ("id", "reference", "hypothesis", "errors", "words")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=path_argument, metavar="RUN", help=RUN_OR_HUB_NAME)
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="DATA|KEY=VALUE",
        help="given test data, each is scored apart, in place of the run's own",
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
    from steadytrain.report.metrics import finite
    from steadytrain.store.run_folder import results_file
    from steadytrain.training.evaluation import evaluate
    from steadytrain.training.failures import memory_advice

    overrides = _as_overrides(args.overrides)
    trained = load_with_options(args, "eval", overrides)
    config, args.memory_advice = trained.recipe.config, None
    given = _given(overrides)
    others = [value for key, value in given.items() if key.startswith(("data.test", "data.valid"))]
    config.data.forget_corpus(map(Path, _texts_in(others)), given)
    splits = load_splits(trained.recipe, _split_names(trained, given))
    if not splits:
        raise InputError("There is no data to score. Give a manifest, or set data.test.")
    accumulate, workers = config.trainer.accumulate, config.data.chosen_workers
    loader = Loader(config.seed, accumulate, workers, trained.device)
    out = args.out or (args.run if args.run.is_dir() else args.run.parent) / "eval"
    metrics: dict[str, float] = {}
    intervals: dict[str, tuple[float, float]] = {}
    notes: dict[str, str] = {}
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
        notes |= scores.notes
        if scores.records and (args.out or not trained.is_pretrained):
            results[out / results_file(name)] = scores.records
    if args.json:
        for key, (low, high) in intervals.items():
            metrics |= {f"{key}_low": low, f"{key}_high": high}
        print(json.dumps(metrics | notes))
    else:
        ranges = {key: "  (95%: {:.4f} to {:.4f})".format(*ends) for key, ends in intervals.items()}
        shown = {key: f"{round(v, 4)}{ranges.get(key, '')}" for key, v in metrics.items()} | notes
        width = max([20, *map(len, shown)])
        lines = [f"{key:<{width}} {value}" for key, value in shown.items()]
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


def _as_overrides(arguments: list[str]) -> list[str]:
    """One path is `data.test`. Several are named after their files, or else folders or places."""
    paths = [a for a in arguments if os.path.lexists(a) or not re.search("^~[a-z]|=", a)]
    overrides = [argument for argument in arguments if argument not in paths]
    if len(paths) < 2:
        return [*overrides, *(f"data.test={path}" for path in paths)]
    for parts in (slice(-1, None), slice(-2, -1), slice(-2, None)):
        stems = ("-".join(Path(_SUFFIX.sub("", path)).absolute().parts[parts]) for path in paths)
        names = [re.sub(r"[^A-Za-z0-9-]+", "_", stem)[-50:].strip("-_") for stem in stems]
        if all(names) and len(set(names)) == len(paths):
            break
    else:
        names = [f"set{number}" for number, _ in enumerate(paths, 1)]
    return [*overrides, *map("data.test_sets.{}={}".format, names, paths)]


def _given(overrides: list[str]) -> dict[str, Any]:
    from steadytrain.config.changes import flatten
    from steadytrain.config.overrides import parse

    values = {override.key_or_group: override.value() for override in map(parse, overrides)}
    return {key: None if value == "null" else value for key, value in flatten(values)}


def _texts_in(values: list[Any]) -> list[str]:
    listed = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in listed if isinstance(item, str)]


def _split_names(trained: "TrainedModel", given: dict[str, Any]) -> list[str]:
    """Those whose data the command gives, or else the run's own."""
    from steadytrain.batching.splits import knows_its_data, split_names

    data = trained.config.data
    names = split_names(data)[1:]
    named = [name for name in names if given.get(f"data.{name.replace('/', '_sets.')}")]
    if trained.is_pretrained and not named:  # it has no data of its own, and none is held out
        return ["test"] if data.root else []
    if not (named or knows_its_data(trained.recipe.assets) or data.train or data.root):
        return []
    return named or names


def _store(results: dict[Path, Records], outputs: Outputs) -> None:
    from steadytrain._util.files import write_records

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
    layouts = {_KEYS_OF_FIRST_RELEASE, *map(tuple, records)}
    with file.open("rb") as lines:
        try:
            return all(
                type(row) is dict and tuple(row) in layouts for row in map(json.loads, lines)
            )
        except ValueError:  # it is not JSON
            return False
