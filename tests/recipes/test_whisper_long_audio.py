"""Whisper on recordings that are longer than its window."""

from itertools import pairwise

import numpy as np
import pytest
import torch

import steadytrain
from helpers import tone_words
from steadytrain.data import Recording
from steadytrain_recipes.asr.dataset import example_speech
from steadytrain_recipes.whisper import transcription
from steadytrain_recipes.whisper.generation import Generator
from steadytrain_recipes.whisper.timing import Aligned, _first_frames
from steadytrain_recipes.whisper.windows import Cutter

RATE, HOP = 16_000, 320
SAID = tone_words("do re mi " * 4)  # 2.96 s


def noise(seconds, level):
    return np.random.default_rng(0).normal(0, level, int(seconds * RATE))


def windows(*parts, frames=250):
    audio = Recording(np.concatenate(parts, dtype=np.float32), RATE)
    return list(Cutter(RATE, HOP).windows(audio, frames))


@pytest.fixture
def whisper(tiny_whisper):
    return steadytrain.load(tiny_whisper, "model.language=en")


def test_windows_hold_all_speech_once_and_end_in_pauses():
    parts = [SAID, noise(0.5, 0)] * 16 + [noise(70, 0), SAID]
    audio, found = torch.tensor(np.concatenate(parts)).float(), windows(*parts)
    numbers = torch.cat([window.numbers for window in found])
    assert (numbers.diff() > 0).all() and len(numbers) < 62 * 50
    for window in found:
        assert window.frames <= 250 and window.samples[-1].abs().max() < 0.05
        assert torch.equal(window.samples[0], audio[window.numbers[0] * HOP :][:HOP])
    assert sum(int(window.samples.count_nonzero()) for window in found) == audio.count_nonzero()


def test_steady_sound_is_left_out_but_not_the_speech_in_it():
    hum = np.sin(np.arange(9 * RATE) / 20) / 10
    assert not windows(noise(5, 0), noise(70, 0.01), hum, noise(3, 0.3), noise(9, 0))
    loud = noise(20, SAID.std())
    loud[8 * RATE :][: len(SAID)] += SAID
    (window,) = windows(loud)
    assert 7.3 < window.numbers[0] / 50 < 8 and 10.9 < window.numbers[-1] / 50 < 11.6


@pytest.mark.parametrize("seconds", [0.001, 1, 9])
def test_silence_and_noise_give_no_words(whisper, seconds):
    assert [whisper.words(noise(seconds, level), RATE) for level in (0, 0.02)] == [[], []]


def test_words_have_times_in_order_and_none_lies_in_a_pause(whisper):
    words = whisper.words(np.concatenate([SAID, noise(20, 1e-3), SAID]), RATE)
    assert words[-1].start > 22 and all(a.start <= b.start <= b.end for a, b in pairwise(words))
    assert not any(3.6 < word.start < 22.3 for word in words)
    scores = np.repeat(np.eye(3), [2, 5, 3], axis=1)
    assert _first_frames(scores).tolist() == [0, 2, 7]


@pytest.fixture
def scripted(whisper, monkeypatch):
    """Transcribes one window with a model that gives these answers. A number is a time's frame."""
    checkpoint, opened = whisper.recipe.checkpoint, transcription.open_windows

    def tokens(part):
        return [checkpoint.times[part]] if isinstance(part, int) else checkpoint.encode(part)

    def evenly(model, checkpoint, features, encoded, prefix, text, split_at):
        words = checkpoint.decode(text).split()
        return [Aligned(word, 20 * n, 20 * n + 15, 2 * n) for n, word in enumerate(words)]

    def transcribe(*answers, no_speech=0.0, likelihood=-0.5, has_voice=True):
        left, temperatures = list(answers), []

        def generate(self, *arguments, temperature=0.0, **options):
            temperatures.append(temperature)
            return [[token for part in left.pop(0) for token in tokens(part)] + [checkpoint.end]]

        def open_windows(*arguments):
            return opened(*arguments)._replace(no_speech=torch.tensor([no_speech]))

        monkeypatch.setattr(Generator, "__call__", generate)
        monkeypatch.setattr(Cutter, "has_voice", lambda *_: has_voice)
        monkeypatch.setattr(transcription, "align", evenly)
        monkeypatch.setattr(transcription, "open_windows", open_windows)
        monkeypatch.setattr(transcription.Transcription, "_likelihood", lambda *_: likelihood)
        text = whisper.transcribe(
            np.concatenate([tone_words("do re mi " * 2)[:22_000], noise(3, 0)]), RATE
        )
        assert not left
        return text, temperatures

    return transcribe


def test_speech_after_an_early_end_is_decoded_again(scripted):
    assert scripted([0, "do re mi", 70])[0] == "do re mi"
    assert scripted([0, "do", 10, 10, "fa", 20], [0, "re mi", 55])[0] == "do re mi"


def test_a_loop_is_sampled_again_at_rising_temperatures(scripted):
    loop = [0, "do re " * 8 + "do re"]
    assert scripted(loop, loop, [0, "mi", 70]) == ("mi", [0, 0.2, 0.4])


def test_unlikely_text_is_dropped_only_if_there_seems_to_be_no_speech(scripted):
    answer = [0, "do", 70]
    assert scripted(answer, no_speech=0.9, likelihood=-2)[0] == ""
    assert scripted(answer, no_speech=0.9)[0] == scripted(answer, likelihood=-2)[0] == "do"
    assert scripted(answer, no_speech=0.3, has_voice=False)[0] == ""
    assert scripted(answer, no_speech=0.05, has_voice=False)[0] == "do"


def test_speech_has_a_voice_and_noise_that_varies_has_none():
    cutter, bursts = Cutter(RATE, HOP), noise(10, 0.1) * np.repeat(np.arange(50) % 3, 3200)
    hum = np.sin(np.arange(len(bursts)) / 20) / 50
    assert cutter.has_voice(cutter.whole(example_speech(RATE)[:RATE]))
    assert not cutter.has_voice(cutter.whole(torch.tensor(bursts + hum).float()))
