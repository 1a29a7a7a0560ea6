"""Noise and reverberation from folders."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from helpers import assert_same, build

PLAIN = ["augment.speeds=[1.0]", "augment.noise_probability=1", "augment.reverb_probability=1"]


def audio(dataset, seed, training=True, others=()):
    rngs = [np.random.default_rng(each) for each in (seed, *others)]
    batch = dataset.batch([0, *others], rngs, training)
    return batch["audio"][0, : batch["samples"][0]]


@pytest.mark.parametrize("seconds", [0.1, 5])
def test_noise_is_added_at_the_ratio_from_the_samples_generator(tones, tmp_path, seconds):
    noise = np.random.default_rng(0).normal(0, 0.1, (int(44_100 * seconds), 2))
    soundfile.write(tmp_path / "hiss.flac", noise, 44_100)
    (tmp_path / "README").write_text("not audio")
    settings = [*PLAIN, f"augment.noise={tmp_path}", "augment.noise_snr_db=[10,10]"]
    dataset = build("asr_ctc", tones, *settings)[0].dataset("train")
    clean, noisy = audio(dataset, 0, training=False), audio(dataset, 1)
    assert_same(clean, audio(build("asr_ctc", tones, *PLAIN)[0].dataset("train"), 0))
    assert float(20 * (clean.norm() / (noisy - clean).norm()).log10()) == pytest.approx(
        10, abs=0.01
    )
    assert_same(audio(dataset, 1, others=(2, 3)), noisy)
    assert not audio(dataset, 2).equal(noisy)


def test_reverberation_keeps_the_timing_and_the_level(tones, tmp_path):
    response = np.zeros(2000)
    response[[100, 900]] = 0.5, 0.25
    soundfile.write(tmp_path / "room.wav", response, 16_000)
    dataset = build("asr_ctc", tones, *PLAIN, f"augment.reverb={tmp_path}")[0].dataset("train")
    clean = audio(dataset, 0, training=False)
    expected = clean + 0.5 * torch.nn.functional.pad(clean, (800, 0))[: len(clean)]
    torch.testing.assert_close(audio(dataset, 0), expected * clean.norm() / expected.norm())


def test_bad_folders_are_refused_and_a_stored_model_needs_none(cli):
    assert "Fix augment.noise" in cli.train("asr_ctc", "augment.noise=noise").err
    Path("noise").mkdir()
    Path("noise/a.wav").write_text("not audio")
    assert "augment.noise: Cannot read" in cli.train("asr_ctc", "augment.noise=noise").err
    soundfile.write("noise/a.wav", np.zeros(800), 16_000)
    run = cli.train("asr_ctc", "augment.noise=noise", steps=2)
    assert run.summary["skipped_steps"] == 0
    shutil.rmtree("noise")
    assert cli("eval", run.dir).status == 0
