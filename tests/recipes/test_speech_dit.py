"""The text-to-speech recipe."""

import numpy as np
import pytest
import soundfile
import torch

import steadytrain
from helpers import PITCHES, tone_words
from steadytrain_recipes.speech_dit.features import LIMIT, Mel, MelConfig


def tones_in(samples, rate):
    """The words whose pitch leads for at least 60 ms, in order."""
    frames = np.asarray(samples)[: len(samples) // 320 * 320].reshape(-1, 320)
    spectra = np.abs(np.fft.rfft(frames))
    loud = spectra.max(1) > 0.15 * spectra.max()
    pitches = spectra.argmax(1) * rate / 320
    nearest = [min(PITCHES, key=lambda word: abs(PITCHES[word] - pitch)) for pitch in pitches]
    heard = [word if is_loud else None for word, is_loud in zip(nearest, loud, strict=True)]
    held = [a for a, b, c in zip(heard, heard[1:], heard[2:], strict=False) if a and a == b == c]
    return " ".join(dict.fromkeys(held))


@pytest.mark.parametrize("stack", [1, 3])
def test_features_sound_like_their_audio(stack):
    mel, audio = Mel(MelConfig(stack=stack)), torch.from_numpy(tone_words("fa do mi")).float()
    tokens = mel.encode(audio)
    assert (tokens.min(), tokens.max()) == pytest.approx((-LIMIT, LIMIT))
    rebuilt = mel.decode(tokens)
    assert tones_in(rebuilt, 16_000) == "fa do mi"
    assert abs(len(rebuilt) - len(audio)) < 1000
    assert torch.equal(mel.decode(tokens), rebuilt)
    assert mel.decode(mel.encode(torch.zeros(20))).isfinite().all()


def test_it_learns_to_say_a_text(cli, tmp_path):
    run = cli.train("speech_dit", "features.mels=12", "optim.lr=1e-2", steps=300)
    texts = ["--text", "Do fa", "--text", "mi re do"]
    options = ["--steps", 16, "--guidance", 2]  # under more, so small a model loses words
    assert cli("sample", run.dir, *texts, "--out", "out", *options).status == 0
    assert tones_in(*soundfile.read(tmp_path / "out/Do-fa.wav")) == "do fa"
    assert tones_in(*soundfile.read(tmp_path / "out/mi-re-do.wav")) == "mi re do"


def test_previews_export_and_the_options_of_sample(cli, tmp_path):
    run = cli.train("speech_dit", "trainer.precision=bf16", steps=10)
    assert "previews/step-00000010.wav" in run.out
    assert '<audio controls src="data:audio/' in (run.dir / "report.html").read_text()

    def sampled(*options):
        return cli("sample", run.dir, "--out", "out", *options)

    for options in ([], [], ["--seed", 1]):
        assert sampled("--text", "do re", *options).status == 0
    first, again, other = (
        soundfile.read(tmp_path / f"out/do-re{suffix}.wav")[0] for suffix in ("", "-2", "-3")
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    for options, message in [
        ([], "sample RUN --text"),
        (["--text", "do 4"], "was not trained on '4'"),
        (["--text", " "], "This has 0"),
        (["--text", "do " * 100], "twice the longest"),
        (["--text", "do", "--per-class", 2], "is for images"),
    ]:
        assert message in sampled(*options).err
    assert cli("export", run.dir, "--out", "shipped", "--precision", "fp16").status == 0
    shipped = steadytrain.load("shipped")
    guided, plain = shipped.speak("do re"), shipped.speak("do re", guidance=1)
    assert guided.samples.shape == plain.samples.shape == first.shape
    assert not np.array_equal(guided.samples, plain.samples)
