"""Signals, kills, damaged checkpoints, full disks and the lock."""

import json
import os
import resource
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import kills
import rigs
from helpers import Forked, assert_same, hook, read_rows, small, write_manifest
from steadytrain.training import loop as trainer
from steadytrain_recipes.dit.dataset import ImageDataset

CADENCE = ["trainer.log_every=3", "checkpoint.every_steps=4", "model.depth=1"]


@pytest.mark.parametrize(
    ("recipe", "name"), [("dit", "SIGINT"), ("asr_ctc", "SIGTERM"), ("dit", "SIGUSR1")]
)
def test_a_signal_saves_and_going_on_leaves_no_trace(cli, recipe, name):
    whole = cli.train(recipe, *CADENCE, steps=10)
    stop = [*hook("Signal", step=7, name=name), "data.workers=1"]
    stopped = cli.train(recipe, *CADENCE, *stop, steps=10, into="run")
    assert (stopped.status, stopped.summary["status"]) == (0, "interrupted")
    assert f"Saved step 7, and stopped on {name}" in stopped.err
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    resumed = cli.train(recipe, *CADENCE, steps=10, into="run")
    assert "Resuming after step 7" in resumed.err
    assert kills.outcome(resumed.dir) == kills.outcome(whole.dir)


def test_a_signal_ends_a_sweep(cli):
    run = cli.train("dit", "seed=1,2", "-m", *hook("Signal", step=2, name="SIGTERM"))
    assert sorted(path.name for path in run.dir.iterdir()) == ["0", "multirun.yaml"]


def test_a_stop_by_minutes_leaves_no_trace_under_a_step_schedule(cli, monkeypatch):
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: rigs.Clock.now))
    whole = cli.train("dit", *CADENCE, steps=10)
    timed = [*hook("Clock"), "trainer.max_minutes=1"]
    assert cli.train("dit", *CADENCE, *timed, steps=10, into="run").summary["step"] == 7
    resumed = cli.train("dit", *CADENCE, steps=10, into="run")
    assert kills.outcome(resumed.dir) == kills.outcome(whole.dir)


def test_a_cure_applies_from_its_own_step_after_a_crash(cli):
    late = ["trainer.precision=fp16", "stability=none", "stability.heal=true", *CADENCE]
    late += hook("LargeBranches", after_step=5)
    whole = cli.train("dit", *late, steps=9)
    assert whole.summary["healed"][0]["step"] == 6
    cli.train("dit", *late, *hook("Crash", step=7), steps=9, into="run")
    cli("train", "run.dir=run", "hooks.Crash=null")
    resumed = cli.train("dit", *late, steps=9, into="run")
    assert_same(resumed.weights, whole.weights)
    assert (resumed.untimed, resumed.events) == (whole.untimed, whole.events)


def test_kill_9_at_random_moments(cli, tones, tmp_path, monkeypatch):
    def launch(overrides, folder, steps):
        settings = [*overrides, *kills.SETTINGS, f"run.dir={folder}", f"trainer.max_steps={steps}"]
        return Forked(["train", *settings], folder.with_suffix(".log"))

    monkeypatch.setattr(kills, "launch", launch)
    whole = cli.train("asr_ctc", *kills.SETTINGS, "data.workers=1", steps=40)
    kills.run_with_kills([*small("asr_ctc", tones), "data.workers=1"], tmp_path / "killed", 40, 3)
    assert kills.outcome(tmp_path / "killed") == kills.outcome(whole.dir)


def test_a_crash_at_each_sync_or_rename_of_a_save_leaves_a_run_that_resumes(cli, monkeypatch):
    settings = ["checkpoint.every_steps=1", "checkpoint.keep=1", "trainer.log_every=1"]
    settings.append("model.depth=1")
    whole = cli.train("dit", *settings, steps=3)
    for crash_at in range(14, 29):  # through the second save, and the pruning of the first
        calls = iter(range(1000))

        def crashing(real, crash_at=crash_at, calls=calls):
            def call(*arguments):
                if next(calls) == crash_at:
                    raise KeyboardInterrupt
                return real(*arguments)

            return call

        with monkeypatch.context() as patch:
            for name in ("fsync", "rename", "replace"):
                patch.setattr(os, name, crashing(getattr(os, name)))
            patch.setattr("shutil.rmtree", lambda *_, **__: None)  # a killed process tidies nothing
            assert cli.train("dit", *settings, steps=3, into=f"at{crash_at}").status == 130
        resumed = cli.train("dit", *settings, steps=3, into=f"at{crash_at}")
        assert kills.outcome(resumed.dir) == kills.outcome(whole.dir)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("state.safetensors", flip_a_bit),
        ("state.json", lambda path: os.truncate(path, 100)),
        ("model.safetensors", os.unlink),
        ("checksums.json", lambda path: os.truncate(path, 0)),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(cli, file, damage):
    whole = cli.train("dit", *CADENCE, steps=10)
    run = cli.train("dit", *CADENCE, *hook("Crash", step=9), steps=10, into="run")
    damage(run.dir / "checkpoints/last" / file)
    assert "step-00000004" in cli("eval", run.dir).err
    resumed = cli.train("dit", *CADENCE, steps=10, into="run")
    assert f"step-00000008, because its {file} is damaged" in resumed.err
    assert kills.outcome(resumed.dir) == kills.outcome(whole.dir)
    assert (run.dir / "checkpoints/damaged-step-00000008").is_dir()


def test_a_run_with_only_damaged_checkpoints_is_not_started_over(cli):
    run = cli.train("dit", into="run")
    flip_a_bit(run.dir / "checkpoints/last/state.safetensors")
    again = cli.train("dit", steps=9, into="run")
    assert again.status == 2
    assert "Every checkpoint" in again.err
    assert run.summary["step"] == 4


def test_a_full_disk_gets_a_message_and_harms_no_checkpoint(cli):
    whole = cli.train("dit", *CADENCE, steps=10)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        full = cli.train("dit", *CADENCE, *hook("FullDisk", step=5), steps=10, into="run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert full.status == 3
    assert "Free some space" in full.err.splitlines()[-1]
    assert {path.name for path in full.dir.glob("checkpoints/*")} == {"last", "step-00000004"}
    resumed = cli.train("dit", *CADENCE, steps=10, into="run")
    assert kills.outcome(resumed.dir) == kills.outcome(whole.dir)


def test_the_lock_keeps_a_second_run_out_and_dies_with_the_main_process(cli, tones, tmp_path):
    endless = ["run.dir=run", "trainer.max_steps=1000000", "data.workers=1", "trainer.log_every=1"]
    endless.append("checkpoint.every_steps=1000000")
    first = Forked(["train", *small("dit", tones), *endless], os.devnull)
    try:
        while not kills.steps_logged(tmp_path / "run") and first.poll() is None:
            time.sleep(0.05)
        second = cli.train("dit", into="run")
        assert second.status == 2
        assert f"in use by process {first.pid}" in second.err
        os.killpg(first.pid, signal.SIGSTOP)  # so that the worker outlives its parent
        first.kill()
        first.wait()
        assert cli.train("dit", into="run").status == 0
    finally:
        os.killpg(first.pid, signal.SIGKILL)


def test_other_data_is_refused_with_the_difference_unless_accepted(cli, tones, tmp_path):
    cli.train("asr_ctc", into="run")
    batches = cli.train("asr_ctc", "data.batch_seconds=9", steps=6, into="run")
    assert batches.status == 2
    assert "data.batch_seconds was 5.0 and is now 9.0" in batches.err
    moved = f"data.train={write_manifest(tmp_path / 'moved.jsonl', read_rows(tones))}"
    assert cli.train("asr_ctc", moved, steps=6, into="run").status == 2
    accepted = cli.train("asr_ctc", moved, "run.accept_data_change=true", steps=6, into="run")
    assert accepted.summary["step"] == 6
    assert "accept_data_change" not in (accepted.dir / "config.yaml").read_text()


def test_a_resumed_run_builds_no_batch_that_it_has_passed(cli, monkeypatch):
    cli.train("dit", steps=40, into="run")
    built, batch = [], ImageDataset.batch

    def counted(self, indices, rngs, training):
        built.append(training)
        return batch(self, indices, rngs, training)

    monkeypatch.setattr(ImageDataset, "batch", counted)
    cli.train("dit", steps=41, into="run")
    assert sum(built) == 2  # the largest batch, and step 41


def test_the_largest_batch_comes_first_so_memory_runs_out_at_once(
    cli, tones, other_tones, tmp_path
):
    rows = read_rows(tones)
    rows = [row | {"offset": 0, "duration": 0.3, "text": "do"} for row in rows[1:]] * 10 + rows[:1]
    data = [f"data.train={write_manifest(tmp_path / 'm.jsonl', rows)}", f"data.valid={other_tones}"]
    run = cli.train("asr_ctc", *data, *hook("SmallMemory", samples=8000), "trainer.log_every=1")
    assert run.status == 3
    assert "Out of memory. The train sample u0, from" in run.err.splitlines()[-1]
    assert not kills.steps_logged(run.dir)


def test_audio_that_turns_out_unreadable_is_left_out_and_named(cli, tones, tmp_path):
    rows = read_rows(tones)
    (tmp_path / "a.wav").write_bytes((tones.parent / "0.wav").read_bytes())
    manifest = write_manifest(tmp_path / "m.jsonl", [rows[0] | {"audio_filepath": "a.wav"}, *rows])
    data = [f"data.train={manifest}", f"data.valid={manifest}", *hook("Delete", path="a.wav")]
    run = cli.train("asr_ctc", *data, steps=20)
    assert (run.status, run.summary["skipped_steps"]) == (0, 0)
    assert run.summary["unreadable_samples"] == 1
    assert run.summary["metrics"]["valid/unreadable_samples"] == 1
    assert run.err.count(f"left out: {manifest}:1: There is no audio file") == 1
    assert [event["kind"] for event in run.events] == ["unreadable"]


def test_unreadable_images_have_a_limit(cli, tmp_path):
    (tmp_path / "pictures/a").mkdir(parents=True)
    for number in range(100):
        noise = np.random.default_rng(number).integers(256, size=(16, 16), dtype=np.uint8)
        Image.fromarray(noise).save(tmp_path / f"pictures/a/{number:03}.png")
    for number in (1, 3, 5):  # the header is whole, so the start-up check passes
        os.truncate(tmp_path / f"pictures/a/{number:03}.png", 100)
    data = ["data.train=pictures", "data.valid=pictures"]
    stopped = cli.train("dit", *data, "data.max_unreadable=2", steps=8, into="run")
    assert stopped.status == 2
    assert "3 of 100 samples turned out unreadable" in stopped.err.splitlines()[-1]
    assert cli.train("dit", *data, steps=8, into="run").status == 0
    assert json.loads(cli("eval", "run", "--json").out)["valid/unreadable_samples"] == 3
