"""Replay a stored bad step: name its cause, and prove a cure."""

import json
import logging
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from steadytrain.cli.options import path_argument
from steadytrain.errors import InputError, abridge

if TYPE_CHECKING:
    from steadytrain.doctor.report import Report

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "path",
        type=path_argument,
        metavar="RUN_OR_INCIDENT",
        help="of a run, the newest incident is taken",
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="such as doctor.max_replays=200"
    )
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(args: Namespace) -> int:
    from steadytrain.doctor.report import Report

    incident = _incident(args.path)
    report = (
        _diagnose(incident, args.overrides)
        if incident
        else Report(explanation="The run has no incident.")
    )
    print(json.dumps(report.to_dict()) if args.json else report)
    return 0


def _incident(path: Path) -> Path | None:
    from steadytrain.guard.incidents import REPORT_FILE, IncidentFolder
    from steadytrain.store.run_folder import RunFolder

    if path.name == REPORT_FILE:
        path = path.parent
    if (path / REPORT_FILE).is_file():
        return path
    folders = IncidentFolder(RunFolder(path).incidents).paths() or IncidentFolder(path).paths()
    if not folders and not RunFolder(path).config.is_file():
        raise InputError(
            f"{path} is neither a run nor an incident. Give RUN or RUN/incidents/NAME."
        )
    if folders:
        log.info("Incident: %s", folders[-1])
    if folders[:-1]:
        log.info("Earlier ones: %s", abridge(folder.name for folder in folders[:-1]))
    return folders[-1] if folders else None


def _diagnose(incident: Path, overrides: list[str]) -> "Report":
    from steadytrain._util.files import load_state, read_json
    from steadytrain.distributed.device import using_device
    from steadytrain.distributed.parallel_model import wrap_blocks
    from steadytrain.doctor.diagnosis import Diagnosis
    from steadytrain.doctor.report import Report
    from steadytrain.guard.incidents import BATCH_STEM, FIRST_BATCH, REPORT_FILE
    from steadytrain.inference.trained_model import TrainedModel
    from steadytrain.stability.kernels import without_cudnn_attention
    from steadytrain.store import migrations
    from steadytrain.training.step import RecipeLoss

    stored = migrations.incident_report(read_json(incident / REPORT_FILE))
    if (incident / f"{BATCH_STEM}.json").is_file():
        log.info("This incident is from a loop of your own, so its stored report is not replayed.")
        return Report.from_dict(stored)
    if stored.get("signature") == FIRST_BATCH:
        log.info("This is the stored check of the first batch. 'check --model' makes it again.")
        return Report.from_dict(stored)
    if not (incident / "step.json").is_file():
        raise InputError(
            f"{incident} holds only report.json, and no step to replay. Raise doctor.max_disk_mb."
        )
    trained = TrainedModel(incident, overrides)
    trained.add_helpers()
    step = migrations.incident_step(load_state(incident / "step"))
    case = RecipeLoss(trained.recipe).stored_case(step, trained.model, trained.device)
    config = trained.config
    if config.trainer.compile and not config.stability.disable_compile:
        wrap_blocks(trained.model, config.stability, compiled=True, recomputed=False)
        case.is_compiled = True
    # The replay needs the kernels that the step had.
    had_cudnn = step["cudnn_attention"]
    with using_device(config.trainer), nullcontext() if had_cudnn else without_cudnn_attention():
        return Diagnosis(case, config.doctor.max_replays).report_failure()
