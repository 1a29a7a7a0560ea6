"""Whatever ends a run, its last good step is saved, its summary written and its processes gone."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
import soundfile

import kills
import steadytrain
from helpers import Result, hook, read_rows, small, write_manifest

CADENCE = ["trainer.log_every=2", "trainer.validate_every=4", "checkpoint.every_steps=100"]
CADENCE += ["model.depth=1"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tones):
    settings = [*small("dit", tones), *CADENCE, "trainer.max_steps=8"]
    folder = steadytrain.train(*settings, f"run.dir={tmp_path_factory.mktemp('whole')}").dir
    return kills.outcome(folder)


def assert_goes_on_unharmed(cli, run, step, unbroken):
    assert run.summary["step"] == step
    assert (run.dir / "checkpoints/last").resolve().name == f"step-{step:08d}"
    assert not multiprocessing.active_children()
    resumed = cli.train("dit", *CADENCE, steps=8, into=run.dir.name)
    assert f"Resuming after step {step}" in resumed.err
    assert kills.outcome(resumed.dir) == unbroken
    assert resumed.summary["best_step"] == 8


@pytest.mark.parametrize(
    ("place", "step", "saved"),
    [
        ("dataset", 4, 3),
        ("forward", 4, 3),
        ("on_step", 3, 3),
        ("validation", 4, 4),
        ("validation", 8, 8),
        ("preview", 4, 4),
        ("on_metrics", 4, 4),
        ("on_end", 8, 8),
        ("state_dict", 4, 4),
    ],
)
def test_an_exception_anywhere(cli, unbroken, place, step, saved):
    run = cli.train("dit", *CADENCE, *hook("Raise", place=place, step=step), steps=8)
    assert (run.status, run.summary["status"]) == (3, "failed")
    assert "LookupError: a bug of mine (at " in run.summary["error"]
    assert "rigs.py" in run.err and "Traceback" not in run.err
    assert "Traceback" in (run.dir / "train.log").read_text()
    assert_goes_on_unharmed(cli, run, saved, unbroken)


@pytest.mark.parametrize(("how", "message"), [("bug", "a bug of mine"), ("SIGKILL", "was killed")])
def test_a_loader_worker_that_fails(cli, unbroken, how, message):
    fault = hook("Raise", place="dataset", step=4, how=how)
    run = cli.train("dit", *CADENCE, *fault, "data.workers=2", steps=8)
    assert (run.status, run.summary["status"]) == (3, "failed")
    assert message in run.err and "Traceback" not in run.err
    assert_goes_on_unharmed(cli, run, run.summary["step"], unbroken)


def test_a_signal_ends_a_read_that_hangs(cli, unbroken):
    fault = hook("Raise", place="dataset", step=6, how="hang")
    run = cli.train("dit", *CADENCE, *fault, "data.workers=1", steps=8)
    assert (run.status, run.summary["status"]) == (0, "interrupted")
    assert_goes_on_unharmed(cli, run, run.summary["step"], unbroken)


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("forward", "SIGHUP"),
        ("validation", "SIGQUIT"),
        ("preview", "SIGUSR2"),
        ("on_step", "SIGXCPU"),
    ],
)
def test_any_fatal_signal_saves_and_waits_for_no_validation(cli, unbroken, place, name):
    before = signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        run = cli.train("dit", *CADENCE, *hook("Raise", place=place, step=4, how=name), steps=8)
    finally:
        signal.signal(getattr(signal, name), before)
    assert (run.status, run.summary["status"]) == (0, "interrupted")
    assert [row["step"] for row in run.metrics] == [2]
    assert_goes_on_unharmed(cli, run, 4, unbroken)


def test_sighup_stays_ignored_under_nohup(cli):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        run = cli.train("dit", *hook("Signal", step=2, name="SIGHUP"), "data.workers=1")
    finally:
        signal.signal(signal.SIGHUP, before)
    assert run.summary["status"] == "finished"


@pytest.mark.parametrize(("how", "kind"), [("bug", LookupError), ("exit", SystemExit)])
def test_python_gets_the_exception_itself(cli, tones, tmp_path, how, kind):
    fault = hook("Raise", place="on_step", step=3, how=how)
    with pytest.raises(kind):
        steadytrain.train(*small("dit", tones), *fault, "run.dir=run")
    assert Result(0, "", "", tmp_path / "run").summary["step"] == 3
    assert (tmp_path / "run/checkpoints/step-00000003").is_dir()


def test_a_half_done_update_is_kept_aside_and_not_resumed(cli, unbroken):
    run = cli.train("dit", *CADENCE, *hook("Raise", place="update", step=6), steps=8, into="run")
    assert (run.dir / "checkpoints/damaged-step-00000005/model.safetensors").is_file()
    resumed = cli.train("dit", *CADENCE, steps=8, into="run")
    assert "Resuming after step 4" in resumed.err
    assert kills.outcome(resumed.dir) == unbroken


def test_memory_that_runs_out_in_validation_and_in_eval(cli, unbroken, monkeypatch):
    run = cli.train(
        "dit", *CADENCE, *hook("Raise", place="validation", step=4, how="memory"), steps=8
    )
    assert run.status == 3
    assert run.summary["error"].startswith("Out of memory. Set trainer.accumulate=2")
    assert_goes_on_unharmed(cli, run, 4, unbroken)
    monkeypatch.setattr("steadytrain_recipes.dit.model.DiT.forward", lambda *_: bytearray(2**60))
    for command in (["eval", run.dir], ["sample", run.dir, "--out", "out"]):
        done = cli(*command)
        assert done.status == 3
        assert "Out of memory" in done.err and "trainer.accumulate" in done.err


def test_an_unreadable_validation_set_is_refused_by_check_and_costs_no_step(cli, tones, tmp_path):
    audio, rate = soundfile.read(tones.parent / "0.wav")
    soundfile.write(tmp_path / "a.flac", audio, rate)
    os.truncate(tmp_path / "a.flac", 200)
    valid = write_manifest(
        tmp_path / "v.jsonl", [read_rows(tones)[0] | {"audio_filepath": "a.flac"}]
    )
    checked = cli("check", *small("asr_ctc", tones), f"data.valid={valid}")
    run = cli.train("asr_ctc", f"data.valid={valid}")
    for done in (checked, run):
        assert done.status == 2
        assert "In the valid split, 1 of 1 samples turned out unreadable" in done.err
    assert run.summary["status"] == "failed"
    assert (run.dir / "checkpoints/step-00000004").is_dir()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            hook("BadValue", module="blocks.0", value="nan", backward=False),
            "All 3 steps were skipped",
        ),
        ([*hook("Wreck", step=3, factor=1e30), "ema.decay=null"], "No validation loss is finite"),
    ],
)
def test_a_run_that_leaves_no_model_has_failed(cli, fault, message):
    for _ in range(2):
        run = cli.train("dit", *fault, "doctor.enabled=false", steps=3, into="run")
        assert (run.status, run.summary["status"]) == (3, "failed")
        assert message in run.err.splitlines()[-1]
        assert (run.summary["outcome"] == "diverged") == ("validation" in message)
        assert not (run.dir / "model.safetensors").exists()


def test_ctrl_c_that_also_closes_the_pipe(tones, tmp_path):
    endless = ["run.dir=run", "trainer.max_steps=1000000", "trainer.log_every=1", "data.workers=2"]
    command = [sys.executable, "-m", "steadytrain", "train", *small("dit", tones), *endless]
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
    with subprocess.Popen(command, cwd=tmp_path, **piped) as process:
        try:
            while not kills.steps_logged(tmp_path / "run") and process.poll() is None:
                time.sleep(0.05)
            process.stdout.close()
            os.killpg(process.pid, signal.SIGINT)
            assert process.wait(120) == 0
        finally:
            process.kill()
    summary = Result(0, "", "", tmp_path / "run").summary
    assert summary["status"] == "interrupted"
    assert (tmp_path / f"run/checkpoints/step-{summary['step']:08d}").is_dir()
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
