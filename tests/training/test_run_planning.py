"""Defaults and limits that decide whether a run can learn, and messages for near misses."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import steadytrain
from helpers import PLAIN_DIT, REPO, assert_same, hook, read_rows, small, write_manifest
from steadytrain.data import Clip, read_audio
from steadytrain.store.weights import Weights
from steadytrain_recipes.dit import DiTModelConfig

RELEASED_DIT = REPO / "tests/released/0.2.0/dit"


@pytest.mark.parametrize(
    ("size", "channels", "patch"),
    [(8, 1, 2), (28, 1, 4), (32, 3, 4), (64, 3, 4), (64, 1, 8), (32, 16, 2)],
)
def test_the_automatic_patch_fits_the_width(size, channels, patch):
    assert DiTModelConfig(width=96).fitting_patch(size, channels) == patch


def test_new_runs_get_it_and_stored_models_keep_theirs(cli, tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(4):
        Image.new("RGB", (32, 32), (number, 9, 0)).save(tmp_path / f"in/{number}.png")
    new, given = (
        cli.train("dit", "data.train=in", *PLAIN_DIT, f"model.patch_size={p}", steps=1)
        for p in ("null", 4)
    )
    assert (new.weights["embed.weight"].shape[1], "cannot learn" in new.err) == (12, False)
    assert "48 values, and model.width is 32" in given.err
    assert (
        "48 values"
        in cli("check", *small("dit", None), *PLAIN_DIT, "data.train=in", "model.patch_size=4").out
    )
    old = Weights.load(given.dir / "model.safetensors")
    old.config["model"]["patch_size"] = None
    old.save(tmp_path)
    assert [steadytrain.load(run).model.patch for run in (new.dir, tmp_path)] == [2, 4]


def test_utterances_outside_the_limits_are_counted_and_named(cli, tones, other_tones, tmp_path):
    soundfile.write("talk.flac", np.sin(np.arange(90_000)) / 2, 1000)
    long = {"id": "talk", "audio_filepath": "talk.flac", "text": "do"}
    write_manifest(tmp_path / "m.jsonl", [*read_rows(tones), long])
    data = [*small("asr_ctc", tones), "data.train=m.jsonl", "data.test=m.jsonl"]
    assert "talk lasts 90 s, which may not fit in memory" in cli("check", *data).out
    found = json.loads(
        cli("check", *data, "data.min_seconds=0.4", "data.max_seconds=30", "--json").out
    )
    short = sum(len(row["text"].split()) == 1 for row in read_rows(tones))
    counts = found["train"]["counts"]
    assert (counts["under_min_seconds"], counts["over_max_seconds"]) == (short, 1)
    assert (found["train"]["samples"], found["test"]["samples"]) == (40 - short, 41)

    tight = [
        "data.train=m.jsonl",
        f"data.valid={other_tones}",
        *hook("SmallMemory", samples=100_000),
    ]
    failed = cli.train("asr_ctc", *tight, into="run").err.splitlines()[-1]
    assert "sample talk, from" in failed and "m.jsonl:41" in failed
    assert "data.max_seconds" in failed and "accumulate" not in failed
    run = cli.train("asr_ctc", *tight, "data.max_seconds=30", into="run")
    assert run.status == 0
    assert "talk lasts 90 s, over data.max_seconds=30, and is skipped" in run.err


def test_epochs_end_the_run_and_drive_its_schedule(cli):
    settings = ["trainer.max_epochs=3", "trainer.log_every=1", "schedule.warmup_steps=4"]
    settings += ["checkpoint.every_steps=6"]
    run = cli.train("asr_ctc", *settings, steps=None)
    last, rates = run.metrics[-1], [row["train/lr"] / 5e-3 for row in run.metrics]
    assert (run.summary["epochs"], last["train/epoch"], "valid/loss" in last) == (3, 2, True)
    assert rates[:4] == pytest.approx([1 / 8, 3 / 8, 5 / 8, 7 / 8]) and rates[4] > 0.9
    assert rates[4:] == sorted(rates[4:], reverse=True) and 0 < rates[-1] < 0.15
    assert "hours train" in run.err and "are 3 epochs" in run.err
    cli.train("asr_ctc", *settings, *hook("Crash", step=8), steps=None, into="broken")
    assert_same(cli.train("asr_ctc", *settings, steps=None, into="broken").weights, run.weights)
    assert "is finished" in cli("train", "run.dir=broken").err


def test_warmup_steps_equal_their_share(cli):
    by_steps, by_share = (
        cli.train("dit", w, steps=8) for w in ("schedule.warmup_steps=2", "schedule.warmup=0.25")
    )
    assert_same(by_steps.weights, by_share.weights)
    assert "Most of the data is never seen" in by_steps.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train recipe=asr_ctc model.pretrained=x", "a key of model=wav2vec2"),
        ("train recipe=asr_ctc model.lora_rank=4", "a key of model=wav2vec2"),
        ("train recipe=dit optim=adamw optim.momentum=0.9", "a key of optim=muon"),
        ("train recipe=dit schedule.warmup=500", "schedule.warmup_steps=500"),
        ("train recipe=dit schedule.warmup_steps=0.1", "schedule.warmup=0.1"),
        ("train recipe=dit schedule.decay=constant", "schedule.final=1"),
        ("train recipe=dit schedule.decay=null", "schedule.final=1"),
        (f"train recipe=dit run.dir={'x' * 300}", "Shorten it"),
        (f"train run.dir={'x' * 300}", "Shorten it"),
        (f"eval {'x' * 300}", "Shorten it"),
        ("train recipe=dit run.dir=s3://bucket/run", "s3://bucket/run is not valid: it is a URL"),
        ("check recipe=dit data.train=[a,gs://bucket/b]", "is a URL"),
        ("train recipe=dit vae.pretrained=s3://bucket/vae", "is a URL"),
        ("train run.dir=s3://bucket/run", "is a URL"),
        ("eval s3://bucket/run", "is a URL"),
        (f"sample {RELEASED_DIT} --out s3://bucket/out", "is a URL"),
        (f"sample {RELEASED_DIT} --out out --per-class 1000000000", "at most 1,000,000"),
        ("check recipe=dit data.train=~nobody-at-all/a", "There is no"),
    ],
    ids=lambda value: value[:50],
)
def test_a_near_miss_gets_its_fix(cli, tmp_path, arguments, message):
    done = cli(*arguments.split())
    assert (done.status, list(tmp_path.iterdir())) == (2, [])
    assert message in done.err


def test_a_listing_of_bucket_paths_is_told_how_to_use_a_copy(cli, tones, other_tones, tmp_path):
    shutil.copy(tones.parent / "0.wav", "a.wav")
    (tmp_path / "m.csv").write_text("audio,text\ns3://bucket/a.wav,do\n")
    check = ["check", "recipe=asr_ctc", "data.train=m.csv", f"data.valid={other_tones}"]
    assert "data.old_prefix=s3://bucket data.new_prefix=" in cli(*check).err
    assert cli(*check, "data.old_prefix=s3://bucket", "data.new_prefix=.").status == 0


def test_read_audio_takes_a_plain_path(tones):
    file = tones.parent / "0.wav"
    assert all(
        torch.equal(read_audio(path, 8000), read_audio(Clip(file), 8000))
        for path in (file, str(file))
    )
