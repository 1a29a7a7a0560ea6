"""Score a trained model on its validation and test data, or on other data."""

import json
import logging
import os
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from steadytrain.cli.model_options import load_with_options
from steadytrain.cli.options import RUN_OR_HUB_NAME, add_force, path_argument
from steadytrain.errors import InputError, printable

log = logging.getLogger(__name__)


_SUFFIX = re.compile(r"(?<=[^./])\.\w+(\.gz)?$")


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
    from steadytrain._util.files import write_records
    from steadytrain._util.outputs import OutputFolder, Outputs
    from steadytrain.report.metrics import finite
    from steadytrain.store.run_folder import results_file

    trained = load_with_options(args, _as_overrides(args.overrides))
    by_split = trained.evaluate()
    scores = list(by_split.values())
    metrics = finite({key: value for each in scores for key, value in each.metrics.items()})
    intervals = {key: ends for each in scores for key, ends in each.intervals.items()}
    notes = {key: note for each in scores for key, note in each.notes.items()}
    if args.json:
        for key, (low, high) in intervals.items():
            metrics |= {f"{key}_low": low, f"{key}_high": high}
        print(json.dumps(metrics | notes))
    else:
        ranges = {key: "  (95%: {:.4f} to {:.4f})".format(*ends) for key, ends in intervals.items()}
        shown = {key: f"{round(v, 4)}{ranges.get(key, '')}" for key, v in metrics.items()} | notes
        width = max([20, *map(len, shown)])
        lines = [f"{key:<{width}} {value}" for key, value in shown.items()]
        print(printable("\n".join([*lines, "", *scores[-1].examples]).rstrip()))

    results = {results_file(name): each.records for name, each in by_split.items() if each.records}
    if not results or (trained.is_pretrained and not args.out):
        return 0
    out = args.out or (args.run if args.run.is_dir() else args.run.parent) / "eval"
    try:
        with OutputFolder(out, Outputs(trained.input_paths(), args.force)).draft() as draft:
            for name, records in results.items():
                write_records(records, draft / name)
        log.info("Each sample's result: %s", ", ".join(str(out / name) for name in results))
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
