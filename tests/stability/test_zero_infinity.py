"""`zero_infinity` on CTC losses that are not ours."""

import gc
import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional

import foreign
import steadytrain
from families import FAMILIES
from steadytrain import diagnose, stabilize

FLAG = ["stability.zero_infinity=true"]
TARGETS, FRAMES, LENGTHS = torch.tensor([1, 2, 3, 3]), [4, 2], [2, 2]


@pytest.fixture(autouse=True)
def _no_earlier_models():
    """A full collection is slow, so it runs only if an earlier model still patches the loss."""
    if not inspect.isbuiltin(torch.ctc_loss):
        gc.collect()


def beside(criterion):
    return lambda model, x: criterion(model(x).log_softmax(-1), TARGETS, FRAMES, LENGTHS)


@pytest.mark.parametrize(
    "criterion", [functional.ctc_loss, nn.CTCLoss()], ids=["function", "module"]
)
def test_a_loss_beside_the_model_is_reached_and_no_other(criterion, caplog):
    model, other, x, kernel = nn.Linear(3, 4), nn.Linear(3, 4), torch.randn(4, 2, 3), torch.ctc_loss
    loss_fn = beside(criterion)
    assert diagnose(model, loss_fn, x).cure == FLAG
    assert loss_fn(model, x).isinf()

    guards = stabilize(model, FLAG)
    loss_fn(model, x).backward()
    assert model.weight.grad.isfinite().all() and model.weight.grad.any()
    assert loss_fn(other, x).isinf()
    with torch.no_grad():
        assert loss_fn(model, x).isfinite() and loss_fn(other, x).isinf()
    assert guards.zeroed_samples == 2
    assert caplog.text.count("left rows [1] out") == 1
    guards.remove()
    assert loss_fn(model, x).isinf() and torch.ctc_loss is kernel


def test_torch_is_restored_when_the_model_is_freed(request):
    gc.freeze()  # so that the collection below sees only new objects
    request.addfinalizer(gc.unfreeze)
    kernel = torch.ctc_loss
    stabilize(nn.Linear(3, 4), FLAG)
    gc.collect()
    assert torch.ctc_loss is kernel


def test_an_infinite_loss_of_a_sample_that_fits_still_shows():
    model = nn.Linear(3, 4)
    model.bias.data[1] = -torch.inf
    guards = stabilize(model, FLAG)
    assert functional.ctc_loss(model(torch.randn(4, 1, 3)), TARGETS[:2], [4], [2]).isinf()
    guards.remove()


def test_the_loss_inside_transformers():
    model = FAMILIES["wav2vec2"].planted(None)
    batch = {"input_values": torch.randn(1, 2000), "labels": torch.arange(1, 10)[None]}
    assert model(**batch).loss.isinf()
    guards = stabilize(model, FLAG)
    assert model(**batch).loss == 0
    guards.remove()


def test_the_trainer_counts_and_names_what_a_recipes_own_loss_leaves_out(cli):
    settings, kernel = ["trainer.max_steps=3", "data.batch_size=32"], torch.ctc_loss
    with pytest.raises(steadytrain.TrainingError, match="All 3 steps were skipped"):
        steadytrain.train(*settings, "stability.zero_infinity=false", recipe=foreign.FunctionalCtc)
    on = steadytrain.train(*settings, recipe=foreign.FunctionalCtc)
    assert on.summary["skipped_steps"] == 0
    assert 15 < on.summary["zeroed_samples"] < 50
    assert on.summary["metrics"]["valid/zeroed_samples"] > 0
    assert torch.ctc_loss is kernel
