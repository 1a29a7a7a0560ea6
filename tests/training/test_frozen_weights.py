"""The trainer on a model that is not ours, with frozen weights in half precision or fp8."""

import json

import pytest
import torch
from safetensors.torch import load_file

import foreign
import steadytrain
from helpers import assert_same, hook
from steadytrain.testing import check_recipe

SMALL = ["optim.lr=1e-2", "data.batch_size=64", "stability.spike_factor=null"]
OVERFLOWS = ["trainer.precision=fp16", "model.massive=30000"]


def train(*overrides, steps=4):
    return steadytrain.train(
        *SMALL, f"trainer.max_steps={steps}", *overrides, recipe=foreign.FineTune
    )


def weights(run):
    return load_file(run.dir / "model.safetensors")


@pytest.mark.parametrize("frozen", ["fp16", "bf16", "fp8"])
def test_frozen_weights_stay_as_stored_under_every_precision(cli, frozen):
    losses = {}
    for precision in ("fp32", "bf16", "fp16"):
        run = train(f"model.frozen={frozen}", f"trainer.precision={precision}")
        assert run.summary["skipped_steps"] == 0
        assert weights(run)["base.first.weight"].dtype == foreign.STORED[frozen]
        losses[precision] = run.summary["metrics"]["valid/loss"]
    assert losses["bf16"] == pytest.approx(losses["fp32"], rel=0.02)
    assert len(set(losses.values())) == 3
    assert losses["fp16"] == pytest.approx(losses["fp32"], rel=0.02)


def test_fp32_means_fp32_whatever_the_weights(cli):
    loaded, x = steadytrain.load(train("model.frozen=bf16").dir), torch.randn(5, 2)
    exact = foreign.Tuned(loaded.config.model, 2, 3).float()
    exact.load_state_dict(loaded.model.state_dict())
    torch.testing.assert_close(loaded(x), exact(x))


def test_trainable_weights_are_widened_and_resume_exactly(cli):
    settings = ["model.trainable=bf16", "trainer.precision=bf16"]
    whole = train(*settings)
    log = (whole.dir / "train.log").read_text()
    assert "Widened 51 trainable parameters to fp32" in log
    assert "(675 trainable, 7,056 frozen in float16)" in log
    assert "stability.fp32_residual reaches 3 residual blocks (base.items.*)" in log
    head = weights(whole)["head.weight"]
    assert head.dtype == torch.float32 and not torch.equal(head, head.bfloat16().float())
    assert_same(steadytrain.load(whole.dir).model.head.weight.detach(), head)

    with pytest.raises(KeyboardInterrupt):
        train(*settings, "run.dir=broken", *hook("Signal", step=2, name="SIGINT"))
    assert_same(weights(train(*settings, "run.dir=broken")), weights(whole))


@pytest.mark.parametrize("frozen", ["fp16", "fp8"])
def test_it_keeps_the_contract(frozen):
    settings = [*SMALL, f"model.frozen={frozen}", "model.trainable=bf16"]
    assert check_recipe(*settings, recipe=foreign.FineTune) is None


def test_an_overflow_is_healed_under_activation_checkpointing_and_the_run_learns(cli):
    heals = ["stability=none", "stability.heal=true", "trainer.activation_checkpointing=true"]
    run = train(*OVERFLOWS, *heals, "optim.lr=3e-2", steps=200)
    assert run.summary["healed"] == [{"step": 1, "cure": ["stability.fp32_residual=true"]}]
    assert run.summary["skipped_steps"] == 0
    assert run.summary["metrics"]["valid/loss"] < 0.8  # it starts at 1.1
    assert json.loads(cli("diagnose", run.dir, "--json").out)["half_share"] == 1
