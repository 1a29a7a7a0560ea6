"""A run that stops and goes on equals an unbroken one, and its weights load alone."""

from dataclasses import replace

from torch import Tensor

from steadytrain._util.signals import StopSignals
from steadytrain.distributed.ranks import ALONE
from steadytrain.errors import InputError
from steadytrain.inference.trained_model import load
from steadytrain.store.run_folder import RunFolder
from steadytrain.testing.subject import Breach, Subject, first_difference
from steadytrain.training.launch import launch
from steadytrain.training.trainer import TrainingLoop

_SAMPLES_SCORED = 4


def check_resuming(subject: Subject) -> None:
    try:
        whole = _launch(subject, "whole")
        _launch(subject, "broken", stops=True)
        resumed = _launch(subject, "broken")
    except InputError as error:
        raise Breach(str(error)) from None
    if name := first_difference(resumed, whole):
        raise Breach(
            f"'{name}' differs from that of an unbroken run. Keep what lasts from step to step in "
            "parameters, buffers or a hook's state_dict, and build the model and the data from "
            "`config` and `assets` alone."
        )
    try:
        load(subject.scratch / "whole", "trainer.device=cpu")
    except (InputError, AttributeError, KeyError) as error:
        raise Breach(
            f"the stored model does not load ({error!r}). `build_model` may use only `config` and "
            "`assets`, so put what `dataset` learns into `self.assets`."
        ) from error


def check_repeating(subject: Subject) -> None:
    """After `check_resuming`, on the run that it has finished."""
    recipe, folder = subject.fresh_recipe(), RunFolder(subject.scratch / "whole")
    if not folder.is_finished():
        return
    launch(recipe, folder)
    try:
        recipe.next_command(str(folder.path))
    except (AttributeError, LookupError) as error:
        raise Breach(
            f"`next_command` fails ({error!r}). No data is read then, so it may use only `config` "
            "and `assets`."
        ) from error


def _launch(subject: Subject, name: str, stops: bool = False) -> dict[str, Tensor]:
    """If it `stops`, that is after one step."""
    folder, signals = RunFolder(subject.scratch / name), StopSignals()
    folder.path.mkdir(exist_ok=True)
    run = TrainingLoop(subject.fresh_recipe(), folder, ALONE)
    for kind, split in run.splits.items():
        if kind != "train":
            run.splits[kind] = replace(split, indices=split.indices[:_SAMPLES_SCORED])
    folder.write_config(run.config)
    signals.received = "request" if stops else None
    run.run(signals)
    return run.model.state_dict()
