"""steadytrain.testing."""

import pytest

import flawed
from helpers import small
from steadytrain.testing import check_recipe

SMALL = ["optim.lr=1e-2", "model.width=16", "model.depth=1"]


@pytest.mark.parametrize("name", ["asr_ctc", "dit", "speech_dit"])
def test_each_shipped_recipe_keeps_the_contract(name, tones):
    assert check_recipe(*small(name, tones)) is None


def test_a_loss_without_floating_inputs_is_poisoned_through_its_gradient():
    assert check_recipe(*SMALL, recipe=flawed.IntegerInputs) is None


@pytest.mark.parametrize(
    ("recipe", "check", "fix"),
    [
        (flawed.SameIds, "has a loss for each sample", "a string of its own"),
        (flawed.TimeFirst, "has a loss for each sample", "along the first dimension"),
        (flawed.MeanLoss, "has a loss for each sample", "not their mean"),
        (flawed.GlobalNoise, "replays a step", "its own generator"),
        (flawed.NoiseInLosses, "replays a step", "draw in `Dataset.batch`"),
        (flawed.InPlace, "replays a step", "Copy it first"),
        (flawed.UsesBatchNorm, "cuts a batch down by id", "no statistic of the batch"),
        (flawed.CentredBatch, "cuts a batch down by id", "in a batch of its own"),
        (flawed.OwnFlags, "obeys the flags", "`self.config.stability` itself"),
        (flawed.NoAutocast, "obeys the flags", "Leave autocast to the trainer"),
        (flawed.NarrowsStream, "obeys the flags", "leaves 'blocks.0' in bf16"),
        (flawed.HidesNan, "survives a poisoned batch", "Remove the nan_to_num"),
        (flawed.Blind, "overfits a batch", "inputs reach the loss"),
        (flawed.Detached, "overfits a batch", "no gradient reaches embed.weight"),
        (flawed.ReadsFlagsOnce, "obeys the flags", "Read them in `forward`"),
        (flawed.CountsSteps, "resumes", "differs from that of an unbroken run"),
        (flawed.SizesOutsideAssets, "resumes", "into `self.assets`"),
        (flawed.NextCommandNeedsData, "repeats a finished run's command", "only `config`"),
    ],
)
def test_each_mistake_is_named_with_its_fix(recipe, check, fix):
    with pytest.raises(AssertionError) as failure:
        check_recipe(*SMALL, recipe=recipe, overfit_steps=40)
    (line,) = (line for line in str(failure.value).splitlines() if line.startswith(f"- {check}:"))
    assert fix in line
