"""A sample's loss depends on the weights, that sample and the step's seed, and on nothing else."""

import copy

import torch
from torch import Tensor, nn

from steadytrain.batching.dataset import Batch
from steadytrain.errors import InputError
from steadytrain.testing.subject import Breach, Subject, first_difference
from steadytrain.training.step import batch_loss, guarded_losses, kept_sum

_OWN_GENERATOR = "Draw all that is random about a sample from its own generator in `rngs`."


def check_rows(subject: Subject) -> None:
    # At two sizes, since another dimension may match one of them by chance.
    for batch in (subject.batch(), subject.batch(subject.indices[:1])):
        if len(set(batch.ids)) != len(batch) or not all(isinstance(i, str) for i in batch.ids):
            raise Breach(f"the ids are {batch.ids}. Give each sample a string of its own.")
        fields = {**batch.tensors, **batch.texts, "weights": batch.weights, "files": batch.files}
        for name, field in fields.items():
            if field is not None and (getattr(field, "ndim", 1) == 0 or len(field) != len(batch)):
                raise Breach(
                    f"the batch's '{name}' does not have a row for each of its {len(batch)} ids. "
                    "Put the samples along the first dimension."
                )
    batch = subject.batch()
    losses = guarded_losses(subject.recipe, subject.model(), batch)
    try:
        batch_loss(batch, losses)
    except InputError as error:
        raise Breach(str(error)) from None
    if not losses.values.requires_grad:
        raise Breach("the loss has no gradient. Do not detach it, or compute it under no_grad.")
    if not kept_sum(losses).isfinite():
        raise Breach(f"the losses of {batch.ids} are {losses.values.tolist()}. Make them finite.")


def check_replay(subject: Subject) -> None:
    model = subject.model()
    for training in (True, False):
        batch = subject.batch(training=training)
        before = copy.deepcopy(batch.tensors)
        if name := first_difference(subject.batch(training=training).tensors, before):
            raise Breach(f"'{name}' differs when the batch is built again. {_OWN_GENERATOR}")
        first = subject.losses(model.train(training), batch, seed=1)
        if name := first_difference(batch.tensors, before):
            raise Breach(f"the batch's '{name}' is changed in place. Copy it first.")
    advice = "Apart from dropout, draw in `Dataset.batch`, and put the values in the batch."
    if not torch.equal(subject.losses(model, batch, seed=2), first):
        raise Breach(f"in evaluation mode, the loss differs from call to call. {advice}")
    if name := first_difference(_gradients(subject), _gradients(subject)):
        raise Breach(f"the gradient of '{name}' differs when a step is taken again. {advice}")


def check_cutting(subject: Subject) -> None:
    batch, model = subject.batch(), subject.model()
    if len(batch) < 2:
        raise Breach("no two training samples can share a batch. Give the check more.")
    mixing = (
        "Use no statistic of the batch, in the loss or in BatchNorm; LayerNorm and GroupNorm fit."
    )
    # Copies keep the shapes, so that dropout draws the same numbers.
    rows, first = range(len(batch)), subject.losses(model, batch)[0]
    for copied in (rows, *([row] for row in rows[1:])):
        if _differs(subject, model, batch.select([0 if r in copied else r for r in rows]), first):
            raise Breach(f"in training, the loss of {batch.ids[0]} depends on the others. {mixing}")
    for row, index in enumerate(subject.indices):
        _check_row_alone(batch.select([row]), subject.batch([index]))
    batch = subject.batch(training=False)
    together = subject.losses(model.eval(), batch)
    for row, (name, index) in enumerate(zip(batch.ids, subject.indices, strict=True)):
        if _differs(subject, model, batch.select([row]), together[row]):
            raise Breach(f"the loss of {name} changes when the others are cut away. {mixing}")
        alone = subject.batch([index], training=False)
        if not _is_close(subject.losses(model, alone)[0], together[row]):
            raise Breach(
                f"the loss of {name} changes in a batch of its own. Mask the padding, in the model "
                "and in the loss."
            )


def _differs(subject: Subject, model: nn.Module, cut: Batch, expected: Tensor) -> bool:
    """Compare the first row's loss, unless the loss refuses padding beyond the longest sample.

    An RNN-T loss does. The row is also tried in a batch of its own, where any error is raised.
    """
    try:
        return not _is_close(subject.losses(model, cut)[0], expected)
    except Exception:
        return False


def _check_row_alone(cut: Batch, alone: Batch) -> None:
    if alone.ids != cut.ids:
        raise Breach(f"{cut.ids[0]} is {alone.ids[0]} in another batch. Name it after its index.")
    for name, tensor in alone.tensors.items():
        if tensor.shape == cut[name].shape and not _is_close(tensor.double(), cut[name].double()):
            raise Breach(
                f"'{name}' of {cut.ids[0]} changes in a batch of its own. Use no statistic of the "
                f"batch. {_OWN_GENERATOR}"
            )


def _gradients(subject: Subject) -> dict[str, Tensor]:
    model = subject.model()
    subject.stepper(model).step([subject.batch()], 1)
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return torch.allclose(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
