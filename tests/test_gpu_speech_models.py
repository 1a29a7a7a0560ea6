"""Pretrained speech models on CUDA."""

import pytest
from test_gpu import CUDA

import steadytrain
from helpers import tone_words
from speech_models import write_ctc

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["fp16", "auto"])
@pytest.mark.parametrize("kind", ["whisper", "parakeet_ctc", "wav2vec2-bert"])
def test_it_learns_and_transcribes(tiny_whisper, tones, tmp_path, kind, precision):
    model = ["recipe=whisper", f"model.pretrained={tiny_whisper}"]
    if kind != "whisper":
        write_ctc(tmp_path / "hf", kind)
        model = ["recipe=asr_ctc", "model=wav2vec2", f"model.pretrained={tmp_path}/hf"]
    settings = [f"trainer.device={CUDA}", f"trainer.precision={precision}", "optim.lr=3e-3"]
    settings += [f"data.train={tones}", "trainer.max_steps=30", f"run.dir={tmp_path}/run"]
    run = steadytrain.train(*model, *settings)
    before, after = (run.summary[key]["valid/loss"] for key in ("before_training", "metrics"))
    assert after < before and run.summary["skipped_steps"] == 0
    on_gpu, on_cpu = (
        steadytrain.load(run.dir, f"trainer.device={device}", "trainer.precision=fp32")
        for device in (CUDA, "cpu")
    )
    audio = tone_words("do re mi")
    assert on_gpu.transcribe(audio, 16_000) == on_cpu.transcribe(audio, 16_000)
    words = on_gpu.words(tone_words("do re mi " * 5), 16_000)  # longer than Whisper's window
    assert all(word.start <= word.end <= 4 for word in words)
