"""Beam search, word times, long audio, and what eval reports."""

import gzip
import itertools
import json
import math
import shutil
from collections import defaultdict

import jiwer
import numpy as np
import pytest
import soundfile
import torch

import steadytrain
from helpers import PITCHES, arpa, needs_flashlight, read_rows, tone_words, write_manifest
from steadytrain.data import Clip, Recording, read_audio
from steadytrain_recipes.asr.scoring import bootstrap
from steadytrain_recipes.asr.tokenizers import load_tokenizer
from steadytrain_recipes.asr_ctc import long_audio
from steadytrain_recipes.asr_ctc.beam_search import BeamSearch
from steadytrain_recipes.asr_ctc.decoding import DecodingConfig, greedy, words_of

KINDS = ["word", "char", "sentencepiece"]


def transcript(search, tokenizer, probabilities):
    path = search(torch.as_tensor(probabilities).log())
    assert len(path) == len(probabilities)
    return " ".join(word.text for word in words_of(path, tokenizer))


@needs_flashlight
def test_the_beam_finds_the_likeliest_transcript_where_greedy_does_not():
    tokenizer = load_tokenizer({"kind": "char", "tokens": ["a", "b"]})
    search, greedy_misses = BeamSearch(DecodingConfig(beam=500), tokenizer), 0
    for _ in range(20):
        probabilities, totals = torch.randn(5, 3).softmax(-1), defaultdict(float)
        for path in itertools.product(range(3), repeat=5):
            text = tokenizer.decode([token for token, _ in itertools.groupby(path)])
            totals[text] += float(probabilities[range(5), path].prod())
        assert transcript(search, tokenizer, probabilities) == max(totals, key=totals.get)
        greedy_misses += transcript(greedy, tokenizer, probabilities) != max(totals, key=totals.get)
    assert greedy_misses


SAVED = {
    "clean": str.encode,
    "gzip": lambda text: gzip.compress(text.encode()),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "spaces": lambda text: ("Made by a tool\n\n" + text.replace("\t", " ")).encode("utf-8-sig"),
}


@needs_flashlight
@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("kind", ["word", "char"])
def test_a_language_model_settles_a_doubt(tmp_path, kind, saved):
    (lm := tmp_path / "lm.arpa").write_bytes(SAVED[saved](arpa("ABC", ["A C"])))
    tokenizer = load_tokenizer({"kind": kind, "tokens": [*"abc", *" " * (kind == "char")]})
    certain = torch.eye(tokenizer.classes).clamp(min=1e-5)
    doubt = 0.6 * certain[2] + 0.4 * certain[3]
    frames = torch.stack([*[certain[1]] * 3, certain[4 * (kind == "char")], doubt])
    assert transcript(greedy, tokenizer, frames) == "a b"
    assert transcript(BeamSearch(DecodingConfig(lm=lm), tokenizer), tokenizer, frames) == "a c"
    assert (
        transcript(BeamSearch(DecodingConfig(lm=lm, lm_weight=0), tokenizer), tokenizer, frames)
        == "a b"
    )


@needs_flashlight
@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_model_with_a_language_model(cli, tone_runs, tmp_path, kind):
    soundfile.write("a.wav", tone_words("mi mi do fa"), 16_000)
    (tmp_path / "lm.arpa").write_text(arpa([*PITCHES, "xyz"], ["do fa"]))
    for options in (["--beam", "8"], ["decoding.beam=8"], ["--lm", "lm.arpa"]):
        done = cli("transcribe", tone_runs(kind), "a.wav", *options)
        assert done.out == "a.wav\tmi mi do fa\n"
    assert "cannot spell these words" in done.err
    scored = cli("eval", tone_runs(kind), "decoding.lm=lm.arpa", "--json", "--out", "out")
    assert json.loads(scored.out)["valid/wer"] < 0.1


@needs_flashlight
def test_a_bad_language_model_is_told_once(cli, tone_runs, tmp_path):
    cases = {"hello": "no \\1-grams", arpa("xy", ["x y"]): "spell no word"}
    for text, message in (cases | {arpa(PITCHES, ["do fa"])[:-25]: "KenLM cannot read"}).items():
        (tmp_path / "lm.arpa").write_text(text)
        done = cli("transcribe", tone_runs(), "a.wav", "b.wav", "--lm", "lm.arpa")
        assert done.status == 2 and done.err.count(message) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_long_audio_is_transcribed_in_windows_and_words_have_their_times(
    tone_runs, tmp_path, monkeypatch, kind
):
    monkeypatch.setattr(long_audio, "_SEARCHED_FRAMES", 300)
    said = np.random.default_rng(0).choice(list(PITCHES), 200).tolist()
    soundfile.write(tmp_path / "long.flac", tone_words(" ".join(said), 22_050), 22_050)
    model, lengths = steadytrain.load(tone_runs(kind), "decoding.window_seconds=1"), []
    model.model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    words = model.words(tmp_path / "long.flac")
    assert jiwer.wer(" ".join(said), " ".join(word.text for word in words)) < 0.05
    assert max(lengths) < 1.1 * 16_000
    assert all(a.start < a.end <= b.start for a, b in itertools.pairwise(words))
    sounding = [said[min(int((w.start + w.end) / 2 / 0.24 - 0.1), 199)] == w.text for w in words]
    assert np.mean(sounding) > 0.9


@pytest.mark.parametrize("total", [1, 30, 31, 47, 200])
def test_stitching_gives_each_frame_once(total):
    frames = torch.randn(total, 3).log_softmax(-1)
    parts = long_audio.stitched(lambda start, count: frames[start:][:count], total, 20)
    assert torch.cat(list(parts)).equal(frames)


def test_a_long_mp3_is_read_as_it_decodes_whole(tmp_path, capfd):
    soundfile.write(path := tmp_path / "a.mp3", np.tile(tone_words("do re mi fa"), 70), 16_000)
    whole, recording = read_audio(Clip(path), 16_000), Recording(path)
    for start in range(0, 68, 3):
        expected = whole[start * 16_000 :][: 4 * 16_000]
        torch.testing.assert_close(recording.read(start, 4, 16_000), expected, atol=1e-5, rtol=0)
    assert not capfd.readouterr().err


def test_folders_and_timestamps(cli, tone_runs, tmp_path):
    (tmp_path / "talks/day 2").mkdir(parents=True)
    soundfile.write("talks/day 2/b.FLAC", tone_words("re fa"), 16_000)
    soundfile.write("talks/a.wav", tone_words("do"), 16_000)
    for stray in ("._a.wav", "notes.txt"):
        (tmp_path / "talks" / stray).write_text("no audio")
    done = cli("transcribe", tone_runs(), "./talks", "--json", "--timestamps")
    rows = list(map(json.loads, done.out.splitlines()))
    assert [(r["path"], r["text"]) for r in rows] == [
        ("./talks/a.wav", "do"),
        ("./talks/day 2/b.FLAC", "re fa"),
    ]
    assert [list(word) for word in rows[1]["words"]] == [["text", "start", "end"]] * 2
    assert done.status == 0 and "notes.txt" in done.err
    assert "Add --lm" in cli("transcribe", tone_runs(), "talks", "--lm-weight", "2").err
    (tmp_path / "empty").mkdir()
    assert cli("transcribe", tone_runs(), "empty").status == 2


def test_eval_writes_each_utterance_and_gives_an_interval(cli, tone_runs, tones, tmp_path):
    rows = read_rows(tones)
    rows[:10] = [row | {"text": f"{row['text']} do"} for row in rows[:10]]
    shutil.copytree(tone_runs(), "run")
    done = cli("eval", "run", f"data.test={write_manifest(tmp_path / 'a.jsonl', rows)}", "--json")
    scores, results = json.loads(done.out), read_rows(tmp_path / "run/eval/test.jsonl")
    assert {r["id"]: r["reference"] for r in results} == {r["id"]: r["text"] for r in rows}
    rate = sum(r["errors"] for r in results) / sum(r["words"] for r in results)
    assert 0 < scores["test/wer_low"] < scores["test/wer"] == pytest.approx(rate)
    assert scores["test/wer"] < scores["test/wer_high"]
    assert "(95%: " in cli("eval", "run").out


def test_the_interval_is_that_of_a_binomial_for_single_words():
    low, high = bootstrap(np.arange(2000) % 5 == 0, np.ones(2000))
    half_width = 1.96 * math.sqrt(0.2 * 0.8 / 2000)
    assert (low, high) == pytest.approx((0.2 - half_width, 0.2 + half_width), abs=0.002)
