"""Report what is wrong with a recipe's data or model, without training."""

import json
import logging
import re
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadytrain.cli.options import add_config_options, config_options
from steadytrain.errors import InputError, printable

if TYPE_CHECKING:
    from steadytrain import Recipe, Report
    from steadytrain.batching.problems import Inspection, Problem

log = logging.getLogger(__name__)

_SHOWN_OF_A_KIND, _SHOWN_CLASSES, _BINS, _BAR_WIDTH = 10, 30, 8, 30


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  steadytrain check recipe=asr_ctc data.train=train.csv"
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for train")
    parser.add_argument("--json", action="store_true", help="print one JSON object, by split")
    parser.add_argument(
        "--model",
        action="store_true",
        help="check the model on the first batch, in place of the data",
    )
    add_config_options(parser)


def run(args: Namespace) -> int:
    from steadytrain.batching.splits import check_data
    from steadytrain.launch.composer import Composer
    from steadytrain.training.warm_start import inherit

    recipe = Composer(config_options(args)).job(args.overrides).recipe
    if args.model:
        report = _check_model(recipe)
        print(json.dumps(report.to_dict()) if args.json else report)
        return 0
    inherit(recipe)
    found = check_data(recipe)
    if args.json:
        print(json.dumps({split: _as_json(inspection) for split, inspection in found.items()}))
    else:
        for split, inspection in found.items():
            print(printable("\n".join(_as_lines(split, inspection))), end="\n\n")
    refused = [p for each in found.values() for p in each.problems.listed if p.refuses]
    if refused:
        raise InputError(f"Training would be refused. The first reason: {refused[0]}")
    log.info("Training would take this data.")
    return 0


def _check_model(recipe: "Recipe[Any]") -> "Report":
    """The model is built as for a new run, with its hooks and starting weights."""
    from steadytrain.distributed.device import using_device
    from steadytrain.distributed.ranks import ALONE
    from steadytrain.store.run_folder import RunFolder
    from steadytrain.training.loop import TrainingLoop

    recipe.config.resolve_auto()
    with tempfile.TemporaryDirectory() as scratch, using_device(recipe.config.trainer):
        return TrainingLoop(recipe, RunFolder(Path(scratch)), ALONE).examine_first_step()


def _as_json(inspection: "Inspection") -> dict[str, Any]:
    values: dict[str, Any] = {"samples": inspection.samples}
    if inspection.durations is not None:
        values["seconds"] = round(sum(inspection.durations), 3)
        bins = _histogram(inspection.durations)
        values["histogram"] = [{"from": low, "to": high, "samples": n} for low, high, n in bins]
    if inspection.classes is not None:
        values["classes"] = inspection.classes
    if inspection.buckets is not None:
        values["buckets"] = inspection.buckets
    problems = inspection.problems
    if problems.notes:
        values["notes"] = problems.notes
    return values | {"counts": problems.counts, "problems": list(map(_fields, problems.listed))}


def _fields(problem: "Problem") -> dict[str, Any]:
    place = re.fullmatch(r"(.*):(\d+)", problem.source, re.DOTALL)
    file, line = (place[1], int(place[2])) if place else (problem.source or None, None)
    where = {"kind": problem.kind, "file": file, "line": line}
    return where | {"message": str(problem), "refuses": problem.refuses}


def _as_lines(split: str, inspection: "Inspection") -> Iterator[str]:
    total = sum(inspection.durations or [])
    length = f"{total / 3600:.1f} hours" if total >= 3600 else f"{total:.1f} seconds"
    yield f"{split}: {inspection.samples:,} samples" + (f", {length}" if total else "")
    bins = _histogram(inspection.durations or [])
    bars = {f"{low:6.2f} to {high:6.2f} s": count for low, high, count in bins}
    classes = sorted((inspection.classes or {}).items())
    bars |= classes[:_SHOWN_CLASSES]
    bars |= inspection.buckets or {}
    for label, count in bars.items():
        bar = "#" * -(-_BAR_WIDTH * count // max(bars.values()))
        yield f"  {label:<{max(map(len, bars))}}  {count:>7,}  {bar}".rstrip()
    if classes[_SHOWN_CLASSES:]:
        yield f"  and {len(classes) - _SHOWN_CLASSES:,} more classes"
    yield from (f"  {note}" for note in inspection.problems.notes)
    for kind, count in inspection.problems.counts.items():
        listed = [problem for problem in inspection.problems.listed if problem.kind == kind]
        refuses = any(problem.refuses for problem in listed)
        yield f"  {kind}: {count:,}" + (" (training would be refused)" if refuses else "")
        yield from (f"    {problem}" for problem in listed[:_SHOWN_OF_A_KIND])
        if count > _SHOWN_OF_A_KIND:
            yield f"    and {count - _SHOWN_OF_A_KIND:,} more; --json lists them"
    if not inspection.problems.counts:
        yield "  no other problems" if inspection.problems.notes else "  no problems"


def _histogram(durations: list[float]) -> list[tuple[float, float, int]]:
    import numpy as np

    if not durations:
        return []
    counts, edges = np.histogram(np.round(durations, 2), min(_BINS, len(set(durations))))
    bounds = edges.round(3).tolist()
    return list(zip(bounds, bounds[1:], counts.tolist(), strict=False))
