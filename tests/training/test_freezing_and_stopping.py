"""Freezing, learning rate factors, early stopping, and a hook that ends the run."""

import pytest
import torch
from safetensors.torch import load_file

from helpers import assert_same, hook

STEADY = ["optim=adamw", "schedule.warmup=0", "schedule.final=1", "optim.weight_decay=0.1"]


def moved(weights, start):
    return {name for name in start if not weights[name].equal(start[name])}


def test_freezing_by_name_or_glob(cli, recipe):
    start = cli.train(recipe, "optim.lr=0", steps=1).weights
    run = cli.train(recipe, "optim.freeze=[blocks.0,qkv.weight]")
    frozen = {n for n in start if n.startswith("blocks.0.") or n.endswith("qkv.weight")}
    assert moved(run.weights, start) == moved(cli.train(recipe).weights, start) - frozen
    assert "Did you mean 'blocks'" in cli.train(recipe, "optim.freeze=block").err
    assert "nothing to train" in cli.train(recipe, "optim.freeze=*").err


def test_freezing_for_the_first_steps_and_resuming_across_the_thaw(cli):
    settings = [*STEADY, "optim.freeze=blocks", "checkpoint.every_steps=1", "checkpoint.keep=5"]
    early = [*settings, "optim.freeze_steps=2"]
    whole, always = cli.train("asr_ctc", *early), cli.train("asr_ctc", *settings, steps=2)
    second, third = (
        load_file(whole.dir / f"checkpoints/step-{n:08}/model.safetensors") for n in (2, 3)
    )
    assert_same(second, always.weights)
    assert "blocks.0.attention.qkv.weight" in moved(third, second)
    cli.train("asr_ctc", *early, *hook("Signal", step=1, name="SIGUSR1"), into="broken")
    assert_same(cli.train("asr_ctc", *early, into="broken").weights, whole.weights)


def test_the_larger_gradient_after_a_thaw_is_no_spike(cli):
    only_a_bias = "optim.freeze=[blocks,subsampling,output.weight]"
    run = cli.train(
        "asr_ctc", only_a_bias, "optim.freeze_steps=12", "stability.spike_factor=2", steps=14
    )
    assert run.summary["spikes"] == 0


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_learning_rate_factors(cli, optimizer):
    def step(*overrides):
        return cli.train("asr_ctc", *STEADY, f"optim={optimizer}", *overrides, steps=1).weights

    start, plain = step("optim.lr=0"), step()
    scaled = step(
        "optim.lr_factors={blocks.*:0.1,output:3}", "optim.lr_factors.blocks.1.attention=0"
    )
    for name, before in start.items():
        factor = (
            0
            if name.startswith("blocks.1.attention.")
            else {"blocks": 0.1, "output": 3}.get(name.partition(".")[0], 1)
        )
        torch.testing.assert_close(
            scaled[name] - before, factor * (plain[name] - before), atol=1e-6, rtol=1e-3
        )


def test_early_stopping_ends_with_the_best_weights_and_stays_finished(cli):
    worsens = hook("FavourBlank", step=3)
    settings = [
        *STEADY,
        "trainer.validate_every=1",
        "scoring.metric=loss",
        *worsens,
        "optim.lr=1e-3",
    ]
    run = cli.train("asr_ctc", *settings, "trainer.early_stopping.patience=2", steps=50, into="run")
    best = run.summary["best_step"]
    assert (run.summary["status"], run.summary["step"]) == ("finished", best + 2)
    assert "stopped early: valid/loss has not improved in 2 validations" in run.out
    assert_same(run.weights, load_file(run.dir / "checkpoints/best/model.safetensors"))
    assert run.summary["metrics"]["valid/loss"] == min(row["valid/loss"] for row in run.metrics)
    assert "is finished" in cli("train", "run.dir=run").err
    cli("train", "run.dir=run", "trainer.early_stopping.patience=4")
    assert run.summary["step"] == best + 4


def test_an_improvement_has_to_exceed_min_delta(cli):
    settings = ["trainer.validate_every=2", "trainer.early_stopping.patience=2"]
    assert (
        cli.train("dit", *settings, "trainer.early_stopping.min_delta=9", steps=10).summary["step"]
        == 6
    )


@pytest.mark.parametrize(("where", "last"), [("on_step", 3), ("on_metrics", 4)])
def test_a_hook_ends_the_run_as_its_limit_would(cli, where, last):
    run = cli.train("dit", *hook("Stop", step=3, where=where), "trainer.log_every=2", steps=50)
    assert run.summary.items() >= {"status": "finished", "step": last, "stopped": "enough"}.items()
    assert run.status == 0 and "valid/loss" in run.summary["metrics"] and run.weights
    assert (run.dir / f"checkpoints/step-{last:08}").is_dir()
