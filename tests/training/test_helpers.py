"""A recipe's helpers train with its model, and never ship with it."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import steadytrain
from helpers import assert_same, hook
from new_recipes import Taught
from steadytrain.testing import check_recipe

TAUGHT = ["recipe=own", "recipe._target_=new_recipes.Taught", "trainer.device=cpu"]
PROJECTOR = {"helpers.projector.weight", "helpers.projector.bias"}


@pytest.fixture
def train(cli):
    assert cli("new", "own", "--dir", ".").status == 0

    def train(into, *overrides, steps=4):
        done = cli("train", *TAUGHT, f"trainer.max_steps={steps}", f"run.dir={into}", *overrides)
        assert done.status == 0, done.err
        return load_file(f"{into}/helpers.safetensors")

    return train


def test_only_what_trains_is_stored_and_resuming_is_exact(cli, train):
    short, whole = train("short", "ema.decay=0.5", steps=1), train("whole", "ema.decay=0.5")
    assert whole.keys() == PROJECTOR
    assert not any(whole[name].equal(short[name]) for name in whole)
    stop = hook("Signal", step=2, name="SIGTERM")
    cli("train", *TAUGHT, "trainer.max_steps=4", "run.dir=broken", "ema.decay=0.5", *stop)
    assert_same(train("broken", "ema.decay=0.5"), whole)
    assert_same(load_file("broken/model.safetensors"), load_file("whole/model.safetensors"))
    assert not any("teacher" in n for n in load_file("whole/checkpoints/last/state.safetensors"))


def test_load_and_export_do_not_build_them(cli, train, monkeypatch):
    train("run")
    summary = json.loads(Path("run/summary.json").read_text())
    assert json.loads(cli("eval", "run", "--json").out) == pytest.approx(summary["metrics"])
    monkeypatch.setattr(Taught, "build_helpers", None)
    assert cli("export", "run", "--out", "out", "--precision", "fp16").status == 0
    assert {file.name for file in Path("out").iterdir()} == {"config.json", "model.safetensors"}
    assert not any("helpers" in name for name in load_file("out/model.safetensors"))
    assert not hasattr(steadytrain.load("run").model, "helpers")


def test_a_batch_knows_its_step(train):
    train("run", "trainer.log_every=1", "trainer.accumulate=2", steps=3)
    rows = list(map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()))
    assert [row["train/step"] for row in rows] == [1, 2, 3]
    assert rows[-1]["valid/step"] == 0


def test_the_doctor_replays_a_step_that_uses_them(cli, train):
    x = np.random.default_rng(0).normal(size=(64, 2))
    x[7, 1] = np.nan
    np.savez("mine.npz", x=x, y=np.arange(64) % 2)
    train("run", "data.train=mine.npz", "data.batch_size=32")
    report = json.loads(cli("diagnose", "run", "--json").out)
    assert (report["cause"], report["samples"]) == ("bad_input", ["row-7"])


def test_the_recipe_keeps_the_contract(train):
    assert check_recipe(*TAUGHT) is None


def test_a_run_does_not_resume_with_another_teacher(cli, train, monkeypatch):
    train("run", steps=1)
    build = Taught.build_helpers

    def with_another(recipe):
        helpers = build(recipe)
        helpers["teacher"][0].output.bias.add_(1)
        return helpers

    monkeypatch.setattr(Taught, "build_helpers", with_another)
    refused = cli("train", "run.dir=run", "trainer.max_steps=2")
    assert refused.status == 2 and "build_helpers" in refused.err
    train("run", "run.accept_data_change=true")
