"""Runs that blow up, and each run's outcome. tests/guard/test_blow_ups.py tests the evidence."""

import pytest

from helpers import PLAIN_DIT, assert_same, hook

SMALL = [*PLAIN_DIT, "model.depth=1", "optim=adamw", "trainer.log_every=10"]
TOO_HIGH, HEAL = [*SMALL, "optim.lr=0.3"], "stability.heal=true"


def test_heal_lowers_the_rate_of_a_run_that_would_diverge(cli):
    dead = cli.train("dit", *TOO_HIGH, steps=60)
    advised = dead.summary["blow_up"]["lr_to_try"]
    assert (dead.status, dead.summary["outcome"]) == (0, "diverged")
    assert f"Try a learning rate of {advised:g}" in dead.err
    for text in (dead.out, (dead.dir / "report.html").read_text()):
        assert f"did not recover: {dead.summary['blow_up']['reason']}" in text

    run = cli.train("dit", *TOO_HIGH, HEAL, steps=60)
    (rescue,) = run.summary["rescues"]
    assert (rescue["to"], rescue["lr"], run.summary["outcome"]) == (0, advised, "learned")
    assert run.summary["metrics"]["valid/loss"] < 1.1 < dead.summary["metrics"]["valid/loss"]
    assert [row["step"] for row in run.metrics] == list(range(10, 61, 10))
    assert max(row["train/lr"] for row in run.metrics) <= advised
    assert f"The learning rate is now {advised:g}" in run.err
    assert f"learning rate from 0.3 to {advised:g}" in (run.dir / "report.html").read_text()
    assert not (run.dir / "checkpoints/start").exists()


@pytest.mark.parametrize("optim", ["optim=adamw", "optim=muon"])
def test_the_default_model_is_rescued(cli, optim):
    usual, dead, run = (
        cli.train("dit", optim, *given, steps=40)
        for given in ([], ["optim.lr=1"], ["optim.lr=1", HEAL])
    )
    assert (dead.summary["outcome"], run.summary["outcome"]) == ("diverged", "learned")
    assert run.summary["metrics"]["valid/loss"] < 1.2 * usual.summary["metrics"]["valid/loss"]


@pytest.mark.parametrize("model", [SMALL, ["optim=adamw", "schedule.warmup_steps=70"]])
def test_an_overflow_that_is_a_symptom_is_not_healed_by_wider_layers(cli, model):
    half = ["trainer.precision=fp16", "stability=none"]
    run = cli.train("dit", *model, *half, "optim.lr=1", HEAL, steps=12 if model is SMALL else 80)
    assert (run.summary["healed"], len(run.summary["rescues"]) > 0) == ([], True)
    assert "This is a symptom" in run.err


@pytest.mark.parametrize("stop", [hook("Signal", step=3, name="SIGTERM"), hook("Crash", step=25)])
def test_a_rescue_is_kept_on_resume(cli, stop):
    given = [*TOO_HIGH, HEAL, "checkpoint.every_steps=20", "schedule.warmup_steps=2"]
    whole = cli.train("dit", *given, steps=30)
    cli.train("dit", *given, *stop, steps=30, into="run")
    resumed = cli.train("dit", *given, steps=30, into="run")
    assert resumed.summary["rescues"] == whole.summary["rescues"] != []
    assert_same(resumed.weights, whole.weights)
    assert (resumed.untimed, resumed.events) == (whole.untimed, whole.events)
    own = cli.train("dit", *given, "optim.lr=0.05", "schedule.final=1", steps=32, into="run")
    assert own.metrics[-1]["train/lr"] == 0.05


def test_steps_that_were_rolled_back_do_not_use_up_epochs(cli):
    by_epochs = ["trainer.max_steps=null", "trainer.max_epochs=0.25", HEAL]
    runs = [cli.train("dit", *given, *by_epochs, steps=None) for given in (SMALL, TOO_HIGH)]
    assert [len(run.summary["rescues"]) for run in runs] == [0, 1]
    assert runs[0].summary["step"] == runs[1].summary["step"]


def test_rescues_are_bounded(cli):
    fault = hook("Wreck", step=3, factor=1e20, always=True)
    run = cli.train("dit", *SMALL, *fault, HEAL, "stability.max_rollbacks=2", steps=16)
    assert (run.status, len(run.summary["rescues"]), run.summary["outcome"]) == (3, 2, "diverged")
    assert "Training has blown up" in run.err and "To go on" not in run.err


def test_heal_leaves_a_healthy_run_as_it_is(cli, recipe):
    plain, healed = (cli.train(recipe, *more, steps=12) for more in ([], [HEAL]))
    assert_same(healed.weights, plain.weights)
    assert (healed.untimed, healed.summary["outcome"]) == (plain.untimed, plain.summary["outcome"])


@pytest.mark.parametrize("lr", [0, 1e-8])
def test_a_run_that_stands_still_has_made_no_progress(cli, recipe, lr):
    run = cli.train(recipe, f"optim.lr={lr}", HEAL, steps=12)
    assert (run.status, run.summary["outcome"], run.summary["rescues"]) == (0, "no_progress", [])
    assert "before training" in run.out
