"""Training goes on while a checkpoint is written, and the checkpoint is that of its step."""

import errno
import threading

import pytest
import torch
from safetensors.torch import load_file

import rigs
from helpers import assert_same, hook
from steadytrain._util.files import load_state
from steadytrain.store.checkpoints import Checkpoints
from steadytrain.training.checkpointing import Checkpointer, HostCopies

SETTINGS = ["checkpoint.every_steps=3", "checkpoint.keep=5", "ema.decay=0.9", *hook("LossSum")]


@pytest.fixture
def late_writes(monkeypatch):
    """The write of step 3 begins only when step 5 is done. Gives the steps that it waited for."""
    save, on_step, reached, waited = Checkpoints.save, rigs.LossSum.on_step, threading.Event(), []

    def late_save(checkpoints, step, *arguments):
        if step == 3:
            waited.append(reached.wait(20))
        save(checkpoints, step, *arguments)

    def release(self, trainer, result):
        on_step(self, trainer, result)
        if trainer.step == 5:
            reached.set()

    def install():
        monkeypatch.setattr(Checkpoints, "save", late_save)
        monkeypatch.setattr(rigs.LossSum, "on_step", release)
        return waited

    return install


def contents(run, step):
    folder = run.dir / f"checkpoints/step-{step:08d}"
    state = load_state(folder / "state")
    parts = {name: state[name] for name in ("model", "optimizer", "ema", "hooks")}
    return parts, load_file(folder / "model.safetensors")


def test_later_steps_do_not_reach_a_checkpoint(cli, late_writes):
    stopped = cli.train("dit", *SETTINGS, *hook("Signal", step=3, name="SIGTERM"), steps=7)
    waited = late_writes()
    whole = cli.train("dit", *SETTINGS, steps=7)
    assert waited == [True]
    (found, weights), (expected, final) = contents(whole, 3), contents(stopped, 3)
    expected["hooks"].pop("Signal")
    assert_same((found, weights), (expected, final))
    assert_same(weights["embed.weight"], found["ema"]["average"]["embed.weight"])


def test_a_run_that_is_cut_short_finishes_its_write(cli, late_writes):
    late_writes()
    run = cli.train("dit", *SETTINGS, *hook("Crash", step=5), steps=7)
    assert (run.status, Checkpoints(run.dir).newest_intact()) == (130, 3)


def test_a_rollback_waits_for_its_checkpoint(cli, late_writes):
    late_writes()
    wrecked = [*hook("Wreck", step=4, factor=1e20), "stability.max_bad_steps=2"]
    summary = cli.train("dit", *SETTINGS, *wrecked, "doctor.enabled=false", steps=7).summary
    assert (summary["status"], summary["rollbacks"]) == ("finished", 1)


def test_a_write_that_fails_stops_the_run_which_then_saves_again(cli, monkeypatch):
    save = Checkpoints.save

    def fails_once(checkpoints, step, *arguments):
        if step == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(checkpoints, step, *arguments)

    monkeypatch.setattr(Checkpoints, "save", fails_once)
    run = cli.train("dit", *SETTINGS, steps=100)
    assert (run.status, run.summary["status"]) == (3, "failed")
    assert 3 < run.summary["step"] == Checkpoints(run.dir).newest_intact() <= 6
    assert "Free some space" in run.err


@pytest.mark.parametrize("ending", ["signal", "error"])
def test_a_run_that_is_ending_saves_although_the_write_before_failed(cli, monkeypatch, ending):
    save, end_write, is_ending = Checkpoints.save, Checkpointer.end_write, threading.Event()

    def fails_at_the_end(checkpoints, *arguments):
        if not is_ending.is_set():
            is_ending.wait(20)
            raise OSError(errno.EIO, "Input/output error")
        save(checkpoints, *arguments)

    monkeypatch.setattr(Checkpoints, "save", fails_at_the_end)
    monkeypatch.setattr(
        Checkpointer, "end_write", lambda *a, **k: is_ending.set() or end_write(*a, **k)
    )
    stops = hook("Signal", step=3, name="SIGTERM")
    stops = stops if ending == "signal" else hook("Raise", place="dataset", step=4, how="memory")
    run = cli.train("dit", *SETTINGS, *stops, steps=7)
    assert (run.status, Checkpoints(run.dir).newest_intact()) == (3 * (ending == "error"), 3)
    assert "could not be written" in run.err


def test_each_tensor_is_copied_once_into_the_memory_of_the_last_save():
    copies, weight, places = HostCopies(is_main=True), torch.nn.Parameter(torch.ones(4, 3)), []
    for value in (1.0, 2.0):
        weight.data.fill_(value)
        with copies as copy:
            first, part = copy(weight), copy(weight[1:])
            assert first is copy(weight.detach()) is copy(first)
        assert (first.tolist(), len(part)) == (weight.tolist(), 3)
        places.append(first.data_ptr())
    assert places[0] == places[1] != weight.data_ptr()
