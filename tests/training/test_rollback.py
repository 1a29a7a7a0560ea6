"""A run carries out the policy's verdicts. tests/guard/test_policy.py tests the policy."""

import pytest

import poison
from helpers import PLAIN_DIT, assert_same, hook, small

OFTEN = ["checkpoint.every_steps=10", "trainer.log_every=5", "model.depth=1"]


def test_spike_factor(cli):
    """One huge, finite gradient fills AdamW's second moment, and the weights would stop moving."""
    fault = ["optim=adamw", "stability.clip_norm=null", *hook("Spike", step=12)]
    off = cli.train("dit", *fault, "stability.spike_factor=null", steps=13)
    on = cli.train("dit", *fault, steps=13)
    moment = "optimizer/embed.weight/exp_avg_sq"
    assert on.state[moment].max() < 1 < 1e12 < off.state[moment].max()
    assert (on.summary["skipped_steps"], on.summary["spikes"]) == (0, 1)
    assert "Step 12: bounded as a spike, because its gradient norm" in on.err


def test_a_lasting_change_is_adapted_to(cli):
    run = cli.train("dit", *OFTEN, *hook("LouderLoss", first=45, last=999, factor=100), steps=140)
    assert (run.status, run.summary["rollbacks"]) == (0, 1)
    assert 0 < run.summary["spikes"] < 40
    assert run.metrics[-1]["train/spikes"] == run.metrics[-10]["train/spikes"]
    assert run.summary["metrics"]["valid/loss"] < 1.2


@pytest.mark.parametrize(
    ("model", "factor", "reason"),
    [([], 1e20, "in a row were bad"), ([], 3, "has diverged"), (PLAIN_DIT, 20, "has diverged")],
)
def test_wrecked_weights_are_rolled_back(cli, model, factor, reason):
    fault = [*OFTEN, *model, *hook("Wreck", step=40, factor=factor)]
    off = cli.train("dit", *fault, "stability.max_rollbacks=0", steps=90)
    assert off.status == 3 or off.summary["metrics"]["valid/loss"] > 5
    run = cli.train("dit", *fault, steps=90)
    (event,) = [event for event in run.events if event["kind"] == "rollback"]
    assert event["to"] == 30  # the checkpoint of step 40 holds the wreck
    assert reason in event["reason"]
    assert "rolled back to step 30 (1 of at most 3)" in run.err
    assert [row["step"] for row in run.metrics] == list(range(5, 91, 5))
    assert run.summary["metrics"]["valid/loss"] < 1.2


def test_a_rollback_skips_the_offending_data(cli):
    fault = hook("LouderLoss", first=15, last=28, factor="nan")
    assert cli.train("dit", *OFTEN, *fault, "stability.max_rollbacks=0", steps=30).status == 3
    run = cli.train("dit", *OFTEN, *fault, steps=30)
    assert (run.status, run.summary["rollbacks"], run.summary["skipped_steps"]) == (0, 1, 14)


@pytest.mark.parametrize("factor", [1e20, 20])
def test_rollbacks_are_bounded(cli, factor):
    fault = [*OFTEN, *hook("Wreck", step=38, factor=factor, always=True)]
    run = cli.train("dit", *fault, "stability.max_rollbacks=2", steps=200)
    assert (run.status, run.summary["rollbacks"]) == (3, 2)


def test_a_fault_that_a_flag_cures_is_not_rolled_back(cli):
    half = ["trainer.precision=fp16", "stability=none", *hook("LargeBranches", after_step=15)]
    run = cli.train("dit", *OFTEN, *half, steps=40)
    assert (run.status, run.summary["rollbacks"]) == (3, 0)
    assert "stability.fp32_" in run.err.splitlines()[-1]


@pytest.mark.parametrize("stop", [hook("Signal", step=17, name="SIGTERM"), hook("Crash", step=27)])
def test_stopping_does_not_change_a_run_that_rolls_back(cli, stop):
    fault = [*OFTEN, "checkpoint.keep=1", *hook("Wreck", step=18, factor=1e20, always=False)]
    whole = cli.train("dit", *fault, steps=32)
    cli.train("dit", *fault, *stop, steps=32, into="run")
    resumed = cli.train("dit", *fault, steps=32, into="run")
    assert whole.summary["rollbacks"] == 1
    assert_same(resumed.weights, whole.weights)
    assert (resumed.untimed, resumed.events) == (whole.untimed, whole.events)


def test_every_poisoned_batch_is_accounted_for(recipe, tones, tmp_path):
    summary = poison.run([*small(recipe, tones), "trainer.max_steps=60"], tmp_path, period=20)
    last = {"asr_ctc": ["skipped", "zeroed"], "dit": ["spike", "skipped"]}[recipe]
    assert list(summary["poisoned"].values()) == ["skipped", *last]
    assert summary["status"] == "finished"
