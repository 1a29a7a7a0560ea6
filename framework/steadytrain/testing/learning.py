"""Good steps teach the model, a bad step leaves no trace, and a run resumes exactly."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from steadytrain._util.signals import StopSignals
from steadytrain.batching.dataset import Batch
from steadytrain.distributed.ranks import ALONE
from steadytrain.errors import InputError, abridge
from steadytrain.inference.trained_model import load
from steadytrain.launch.job import Job, launch
from steadytrain.store.run_folder import RunFolder
from steadytrain.testing.subject import Breach, Subject, first_difference
from steadytrain.training.loop import TrainingLoop
from steadytrain.training.warm_start import warm_start

_WARM_UP_STEPS = 10
_SAMPLES_SCORED = 4


def check_overfitting(subject: Subject, steps: int, share: float) -> None:
    model, batch = subject.model(is_stirred=False), subject.batch()
    warm_start(subject.recipe, model)
    stepper, losses = subject.stepper(model), []
    for step in range(1, steps + 1):
        verdict = stepper.step([batch], step, lr_factor=min(step / _WARM_UP_STEPS, 1))
        if not verdict.updated:
            why = verdict.reason
            raise Breach(f"step {step} made no update, because {why}. Check the data and optim.lr.")
        idle = [name for name, p in model.named_parameters() if p.requires_grad and p.grad is None]
        if idle and not subject.recipe.config.trainer.find_unused_parameters:
            raise Breach(
                f"no gradient reaches {abridge(idle)}. Connect them to the loss, freeze them, or "
                "set trainer.find_unused_parameters=true, which DDP then needs."
            )
        losses.append(verdict.loss)
        if losses[0] - losses[-1] >= (1 - share) * abs(losses[0]):
            return
    raise Breach(
        f"in {steps} steps on {len(batch)} samples, the loss went only from {losses[0]:.3g} to "
        f"{min(losses):.3g}. Check that the inputs reach the loss and fit their targets, or try "
        "another optim.lr. If the loss has a floor, raise `overfit_to`."
    )


def check_poison(subject: Subject) -> None:
    batch, model = subject.batch(), subject.model()
    stepper = subject.stepper(model)
    before = copy.deepcopy(model.state_dict())
    if name := _float_input(subject):
        batch = _changed(batch, name, torch.nan)
        what = f"NaN in '{name}' of {batch.ids[0]}"
    else:
        what = "a NaN gradient"
        trained = (p for p in model.parameters() if p.requires_grad)
        handles = [p.register_hook(lambda gradient: gradient * torch.nan) for p in trained]
    verdict = stepper.step([batch], 1)
    for handle in () if name else handles:
        handle.remove()
    if verdict.updated:
        raise Breach(
            f"{what} goes unnoticed, so the doctor cannot name the sample. Remove the nan_to_num "
            "or the test that hides it: the trainer skips the step."
        )
    if changed := first_difference(model.state_dict(), before):
        raise Breach(f"{what} changes '{changed}'. Let only the optimizer write to parameters.")
    if others := [sample for sample in verdict.suspects if sample != batch.ids[0]]:
        raise Breach(f"{what} spreads to {abridge(others)}. Use no statistic of the batch.")
    if not stepper.step([subject.batch()], 2).updated:
        raise Breach(
            f"after {what}, a clean batch fails too. Keep what lasts from step to step in "
            "registered buffers, which the trainer restores."
        )


def _float_input(subject: Subject) -> str | None:
    """The largest of the batch's floating tensors, if the loss depends on it."""
    batch, model = subject.batch(), subject.model()
    sizes = {name: t.numel() for name, t in batch.tensors.items() if t.is_floating_point()}
    if not sizes:
        return None
    name = max(sizes, key=sizes.__getitem__)
    probes = torch.rand(2, *batch[name].shape[1:]) + 0.1  # never zero: it may be only a mask
    first, second = (subject.losses(model, _changed(batch, name, probe)) for probe in probes)
    return None if torch.equal(first, second) else name


def _changed(batch: Batch, name: str, value: torch.Tensor | float) -> Batch:
    tensor = batch[name].clone()
    tensor[0] = value
    return replace(batch, tensors=batch.tensors | {name: tensor})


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
    recipe.config.run.dir = folder.path
    launch(Job(recipe))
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
