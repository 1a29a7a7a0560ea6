"""`steadytrain check --model`: the doctor's report on a recipe's first step."""

import tempfile
from pathlib import Path
from typing import Any

from steadytrain.distributed.device import using_device
from steadytrain.distributed.ranks import ALONE
from steadytrain.doctor.diagnosis import Diagnosis
from steadytrain.doctor.report import Report
from steadytrain.recipe import Recipe
from steadytrain.store.run_folder import RunFolder
from steadytrain.training.trainer import TrainingLoop

_SCALE_STEP = 8


def check_model(recipe: Recipe[Any]) -> Report:
    """The model is built as for a new run, with its hooks and starting weights."""
    config = recipe.config
    config.resolve_auto()
    with tempfile.TemporaryDirectory() as scratch, using_device(config.trainer):
        case = TrainingLoop(recipe, RunFolder(Path(scratch)), ALONE).first_step()
        while True:
            report = Diagnosis(case, config.doctor.max_replays).report()
            if report.cause != "loss_scale_overflow":
                return report
            case.loss_scale = max(case.loss_scale / _SCALE_STEP, 1.0)  # as training would
