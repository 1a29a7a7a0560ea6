"""Whole runs: the folder, resuming, hooks, sweeps and the console."""

import json
import os
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rigs
from helpers import Forked, assert_same, hook, read_rows, small, write_manifest
from steadytrain.training import loop as trainer


def test_the_run_folder(cli, recipe):
    cadence = ["trainer.log_every=2", "trainer.validate_every=3", "checkpoint.every_steps=1"]
    run = cli.train(recipe, *cadence, steps=7)
    expected = {"status": "finished", "step": 7, "skipped_steps": 0, "zeroed_samples": 0}
    assert run.summary.items() >= (expected | {"format_version": 1}).items()
    assert [row["step"] for row in run.metrics if "train/loss" in row] == [2, 3, 4, 6, 7]
    assert [row["step"] for row in run.metrics if "valid/loss" in row] == [3, 6, 7]
    assert yaml.safe_load((run.dir / "config.yaml").read_text())["trainer"]["max_steps"] == 7
    assert "step 4/7" in (run.dir / "train.log").read_text()
    assert "\x1b" not in run.err
    assert "valid/loss" in run.out
    assert "Next: " in run.out
    events = EventAccumulator(str(run.dir / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("valid/loss")] == [3, 6, 7]
    assert {"step-00000006", "step-00000007"} <= {p.name for p in run.dir.glob("checkpoints/*")}
    assert not (run.dir / "checkpoints/step-00000005").exists()
    assert "optimizer/blocks.0.attention.out.bias/exp_avg" in run.state
    scored, final = json.loads(cli("eval", run.dir, "--json").out), run.summary["metrics"]
    assert {name: scored[name] for name in final} == pytest.approx(final)


def test_the_best_checkpoint_outlives_worse_ones(cli):
    wreck = ["schedule.warmup=0.99", "optim.lr=2", "ema.decay=null", "checkpoint.keep=1"]
    run = cli.train("dit", *wreck, "trainer.validate_every=1", "checkpoint.every_steps=1", steps=8)
    best = min(run.metrics, key=lambda row: row["valid/loss"])
    assert run.summary["best_step"] == best["step"] < 8
    scored = json.loads(cli("eval", run.dir / "checkpoints/best", "--json").out)
    assert scored["valid/loss"] == pytest.approx(best["valid/loss"])


def test_the_final_weights_are_the_ema(cli):
    run, name = cli.train("dit", steps=6), "output.project.weight"
    assert_same(run.weights[name], run.state[f"ema/average/{name}"])
    assert not torch.equal(run.weights[name], run.state[f"model/{name}"])


@pytest.mark.parametrize(("recipe", "precision"), [("asr_ctc", "fp32"), ("dit", "fp16")])
def test_resume_is_bit_exact(cli, recipe, precision):
    settings = [
        f"trainer.precision={precision}",
        "trainer.loss_scale={initial:4000000,growth_every:3}",
        "trainer.accumulate=2",
        "trainer.log_every=3",
        "checkpoint.every_steps=4",
        "ema.decay=0.99",
        "model.depth=1",
        *hook("LossSum"),
    ]
    whole = cli.train(recipe, *settings, steps=14)
    crashed = cli.train(recipe, *settings, *hook("Crash", step=11), steps=14, into="broken")
    assert crashed.status == 130
    assert "run.dir=broken" in crashed.err
    resumed = cli.train(recipe, *settings, "data.workers=1", steps=14, into="broken")
    assert "Resuming after step 8" in resumed.err
    assert_same(resumed.state, whole.state)
    assert_same(resumed.weights, whole.weights)
    assert resumed.untimed == whole.untimed


def test_a_finished_run_is_left_alone_unless_it_gets_more_steps(cli):
    first = cli.train("dit", into="run")
    files = {path: path.stat().st_mtime_ns for path in first.dir.rglob("*")}
    again = cli.train("dit", into="run")
    assert (again.status, again.out) == (0, first.out)
    assert {path: path.stat().st_mtime_ns for path in first.dir.rglob("*")} == files

    assert "optim.lr was 0.005 and is now 0.1" in cli.train("dit", "optim.lr=0.1", into="run").err

    longer = cli("train", "run.dir=run", "trainer.max_steps=6", "stability=debug")
    assert longer.status == 0
    assert [row["step"] for row in first.metrics] == [4, 6]
    assert "inf_check: warn" in (first.dir / "config.yaml").read_text()


def test_a_run_that_died_after_its_last_checkpoint_finishes(cli):
    run = cli.train("dit", into="run")
    summary, weights = run.summary, run.weights
    (run.dir / "summary.json").unlink()
    (run.dir / "model.safetensors").unlink()
    assert cli("eval", "run").status == 0
    assert cli.train("dit", into="run").summary == summary
    assert_same(run.weights, weights)


def test_nothing_stored_is_overwritten(cli, tmp_path):
    run = cli.train("dit", into="run")
    stored = (run.dir / "config.yaml").read_text()
    changed = cli.train("dit", "model.depth=3", steps=9, into="run")
    assert changed.status == 2
    assert "model.depth was 2 and is now 3" in changed.err
    assert "recipe.name was dit" in cli.train("asr_ctc", into="run").err
    shutil.rmtree(run.dir / "checkpoints")
    assert "no checkpoint to resume from" in cli.train("dit", steps=9, into="run").err
    assert (run.dir / "config.yaml").read_text() == stored

    (tmp_path / "config.yaml").write_text("mine: 1")
    assert "holds config.yaml, but no run" in cli.train("dit", into=".").err
    assert (tmp_path / "config.yaml").read_text() == "mine: 1"


def test_damaged_or_newer_files_get_a_message(cli):
    run = cli.train("dit", into="run")
    state = run.dir / "checkpoints/last/checksums.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    assert "Upgrade steadytrain" in cli.train("dit", steps=9, into="run").err
    (run.dir / "model.safetensors").write_bytes(b"junk")
    assert "model.safetensors is damaged" in cli("eval", "run").err
    assert "There is no nowhere" in cli("eval", "nowhere").err
    assert "holds no trained model" in cli("eval", ".").err


def test_minutes_drive_the_schedule_unless_steps_are_given(cli, monkeypatch):
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: rigs.Clock.now))
    clock = [*hook("Clock"), "trainer.max_minutes=2", "trainer.log_every=1", "schedule.warmup=0.25"]
    timed = cli.train("dit", *clock, "schedule.decay=linear", steps=None)
    rates = [row["train/lr"] / 5e-3 for row in timed.metrics]
    assert timed.summary["step"] == 13
    assert max(rates) == pytest.approx(1)
    assert rates[-1] == pytest.approx(1 / 9)
    stopped = cli.train("dit", *clock, steps=1000)
    assert (stopped.status, stopped.summary["step"]) == (0, 13)
    assert stopped.summary["metrics"]["valid/loss"] > 0
    assert stopped.metrics[-1]["train/lr"] == pytest.approx(5e-3 * 12.5 / 250)


def test_hooks_get_their_arguments_and_events(cli):
    rigs.LossSum.events.clear()
    run = cli.train("dit", *hook("LossSum", factor=2), "trainer.log_every=1")
    assert rigs.LossSum.events == ["start 0", "end 4"]
    total = 2 * sum(row["train/loss"] for row in run.metrics)
    assert run.metrics[-1]["mine/total"] == pytest.approx(total)
    assert "Cannot store hooks/Unstorable/seen" in cli.train("dit", *hook("Unstorable")).err


def test_multirun(cli, tmp_path):
    run = cli.train("dit", "seed=1,2", "optim=adamw,muon", "--multirun", steps=2, into="sweep")
    assert run.status == 0
    configs = [yaml.safe_load((run.dir / f"{n}/config.yaml").read_text()) for n in range(4)]
    jobs = [(config["seed"], "momentum" in config["optim"]) for config in configs]
    assert jobs == [(1, False), (1, True), (2, False), (2, True)]
    first, third = (load_file(run.dir / f"{n}/model.safetensors")["embed.weight"] for n in (0, 2))
    assert not torch.equal(first, third)

    assert cli.train("dit", "optim.lr=1e-3,-1", "--multirun", into="refused").status == 2
    assert not (tmp_path / "refused").exists()


def test_a_sweep_never_reports_another_jobs_run(cli):
    assert cli.train("dit", "optim.lr=0.1,0.2", "-m", steps=1, into="sweep").status == 0
    assert cli.train("dit", "optim.lr=0.1,0.2", "-m", steps=1, into="sweep").status == 0
    assert cli.train("dit", "optim.lr=0.2,0.1", "-m", steps=1, into="sweep").status == 2


def test_a_short_run_that_diverges_does_not_count_as_finished(cli):
    run = cli.train("dit", "trainer.precision=fp16", "optim.lr=1e6", steps=6)
    assert (run.status, run.summary["status"]) == (3, "failed")


def test_changed_training_data_is_noticed(cli, tones, tmp_path):
    manifest = write_manifest(tmp_path / "m.jsonl", read_rows(tones))
    run = cli.train("asr_ctc", f"data.train={manifest}")
    write_manifest(manifest, read_rows(tones)[1:])
    assert "had 40 samples and now has 39" in cli("eval", run.dir).err
    assert "There is no" in cli("eval", run.dir, "data.root=nowhere").err


def test_a_sweep_goes_on_after_a_job_that_dies(cli):
    fault = ["trainer.precision=fp16", *hook("LargeGates"), "stability.on_bad_step=raise"]
    run = cli.train("dit", *fault, "stability=none,default", "-m")
    assert run.status == 3
    assert read_rows(run.dir / "1/metrics.jsonl")[-1]["step"] == 4


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_live_bar(cli, tmp_path, tones, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = os.openpty()
    run, shown = Forked(["train", *small("dit", tones), "trainer.max_steps=5"], theirs), b""
    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        while b"Next:" not in shown:
            shown += terminal.read(4096) or b"Next:"
        assert run.wait() == 0
    assert "━".encode() in shown
    assert b"train/loss" not in shown
    assert "train/loss" in next(tmp_path.glob("runs/dit-*/train.log")).read_text()


@pytest.mark.parametrize(
    ("recipe", "precision", "device"),
    [
        ("asr_ctc", "bf16", "cpu"),
        ("dit", "fp16", "cpu"),
        *(
            pytest.param(recipe, precision, "cuda", marks=pytest.mark.gpu)
            for recipe in ("asr_ctc", "dit")
            for precision in ("fp32", "bf16", "fp16")
        ),
    ],
)
def test_every_precision_learns_and_reloads(cli, recipe, precision, device):
    settings = [f"trainer.precision={precision}", f"trainer.device={device}", "stability=strict"]
    run = cli.train(recipe, *settings, "stability.grad_clamp=5", "trainer.log_every=5", steps=30)
    assert run.status == 0, run.err
    assert run.metrics[-1]["train/loss"] < 0.8 * run.metrics[0]["train/loss"]
    assert all(tensor.dtype == torch.float32 for tensor in run.weights.values())
    scored = json.loads(cli("eval", run.dir, "--json", "trainer.device=cpu").out)
    assert scored["valid/loss"] == pytest.approx(run.summary["metrics"]["valid/loss"], rel=0.05)
