"""A recipe's step: per-sample losses, gradient accumulation and seeds."""

import copy

import pytest
import torch
from torch import nn

from helpers import assert_same, build, relative_error, stepper_for
from steadytrain import Config, InputError, Losses, Recipe
from steadytrain.config.validation import validate
from steadytrain.data import Batch


class Regression(Recipe):
    def dataset(self, split):
        return None

    def build_model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))

    def losses(self, model, batch):
        error = model(batch["x"]).float().squeeze(1) - batch["y"]
        return Losses(error.abs(), batch["zeroed"])


def regression():
    values = {"recipe": {"name": "r", "_target_": "r.R"}, "ema": {"decay": 0.9}}
    recipe = Regression(validate(Config, values | {"trainer": {"max_steps": 9}}))
    torch.manual_seed(0)
    model = recipe.build_model()
    return model, stepper_for(recipe, model)


def batches(x=None, zeroed=False):
    rows = torch.randn(6, 5, generator=torch.Generator().manual_seed(1))
    if x is not None:
        rows[2, 0] = x
    tensors = {"x": rows[:, :4], "y": rows[:, 4]}
    return [Batch(list("abcdef"), tensors | {"zeroed": torch.full((6,), zeroed)})]


def everything(model, stepper):
    parts = [model, stepper.optimizers, stepper.ema]
    return copy.deepcopy([part.state_dict() for part in parts])


def gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("bad", [{"x": float("nan")}, {"zeroed": True}], ids=str)
def test_a_skipped_step_leaves_weights_buffers_optimizer_and_ema_alone(bad):
    model, stepper = regression()
    assert stepper.step(batches(), 1).updated
    before = everything(model, stepper)
    result = stepper.step(batches(**bad), 2)
    assert not result.updated
    assert (result.fault is None) == result.was_finite == ("zeroed" in bad)
    assert_same(everything(model, stepper), before)
    assert stepper.step(batches(), 3).updated


def test_a_mean_loss_is_refused():
    model, _ = regression()
    recipe = Regression(
        validate(Config, {"recipe": {"name": "r", "_target_": "r.R"}, "trainer": {"max_steps": 1}})
    )
    recipe.losses = lambda model, batch: Losses(model(batch["x"]).mean())
    with pytest.raises(InputError, match="one value for each of the 6 samples"):
        stepper_for(recipe, model).step(batches(), 1)


def one_step(recipe, tones, *overrides, change=lambda micro_batches: micro_batches):
    quiet = ["model.dropout=0"] if recipe == "asr_ctc" else []
    built, model, micro_batches = build(
        recipe, tones, "stability.clip_norm=null", *quiet, *overrides
    )
    result = stepper_for(built, model).step(change(micro_batches), 1)
    return result, gradient(model), micro_batches


@pytest.mark.parametrize("accumulate", [2, 3, 100])
def test_accumulation_equals_the_large_batch(recipe, tones, accumulate):
    large = ["data.batch_seconds=15"] if recipe == "asr_ctc" else []
    whole, whole_gradient, (batch,) = one_step(recipe, tones, *large)
    split, split_gradient, parts = one_step(
        recipe, tones, *large, f"trainer.accumulate={accumulate}"
    )
    assert len(parts) == min(accumulate, len(batch)) > 1
    assert recipe == "dit" or len(set(batch["token_counts"].tolist())) > 1
    assert split.metrics == pytest.approx(whole.metrics, rel=1e-5)
    assert relative_error(split_gradient, whole_gradient) < 1e-5


def test_a_zeroed_utterance_is_left_out_of_the_denominator(tones):
    def unalignable(parts):
        batch = parts[0]
        batch.tensors["tokens"] = nn.functional.pad(batch["tokens"], (0, 90), value=1)
        batch["tokens"][0], batch["token_counts"][0], batch.weights[0] = 1, 90, 90
        return parts

    def removed(parts):
        return [parts[0].select(range(1, len(parts[0]))), parts[1]]

    zeroed, zeroed_gradient, parts = one_step(
        "asr_ctc", tones, "trainer.accumulate=2", change=unalignable
    )
    without, plain_gradient, _ = one_step("asr_ctc", tones, "trainer.accumulate=2", change=removed)
    assert zeroed.zeroed == parts[0].ids[:1]
    assert zeroed.metrics == pytest.approx(without.metrics, rel=1e-5)
    assert relative_error(zeroed_gradient, plain_gradient) < 1e-5


def test_cutting_a_batch_down_changes_nothing_for_the_rest(recipe, tones):
    built, model, (batch,) = build(recipe, tones)
    whole = built.losses(model.eval(), batch).values
    part = batch.select([2, 0])
    assert part.ids == [batch.ids[2], batch.ids[0]]
    torch.testing.assert_close(built.losses(model, part).values, whole[[2, 0]])


def test_dropout_depends_on_the_step_alone(tones):
    built, model, micro_batches = build("asr_ctc", tones, "model.dropout=0.3", "optim.lr=0")
    stepper = stepper_for(built, model)
    first, other, again = (stepper.step(micro_batches, step).loss for step in (5, 6, 5))
    assert first == again != other
