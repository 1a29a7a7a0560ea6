"""Subtitles, M4A, and manifests for `transcribe`."""

import json
from pathlib import Path

import av
import numpy as np
import soundfile

from helpers import tone_words, write_manifest
from steadytrain import Word
from steadytrain.data import read_speech
from steadytrain.inference.subtitles import subtitles


def write_m4a(path, samples, rate):
    with av.open(path, "w") as container:
        stream = container.add_stream("aac", rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([samples] * 2).astype("f4"), "fltp", "stereo")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])


def test_cues_end_at_sentences_and_pauses_and_text_stays_text():
    words = [
        Word("Hi.", 0, 0.3),
        Word("a<b", 0.5, 1),
        Word("-->", 1, 2),
        Word("late", 3600, 3601.5),
    ]
    assert subtitles(words, "srt") == (
        "1\n00:00:00,000 --> 00:00:00,500\nHi.\n\n2\n00:00:00,500 --> 00:00:02,000\na<b ->\n\n"
        "3\n01:00:00,000 --> 01:00:01,500\nlate\n\n"
    )
    assert (
        subtitles(words[1:3], "vtt") == "WEBVTT\n\n00:00:00.500 --> 00:00:02.000\na&lt;b --&gt;\n\n"
    )


def test_cues_are_short_in_any_script():
    for words in (
        [Word("word", n / 4, n / 4 + 0.2) for n in range(100)],
        [Word("字" * 100, 0, 25)],
    ):
        cues = [cue.splitlines()[2:] for cue in subtitles(words, "srt").strip().split("\n\n")]
        assert len(cues) >= 4 and all(len(c) <= 2 and max(map(len, c)) <= 42 for c in cues)
        assert "".join(map("".join, cues)).replace(" ", "") == "".join(w.text for w in words)


def test_subtitle_files(cli, tone_runs):
    Path("talks/b").mkdir(parents=True)
    soundfile.write("talks/a.1.wav", tone_words("do re"), 16_000)
    soundfile.write("talks/b/a.1.wav", tone_words("mi"), 16_000)
    command = ["transcribe", tone_runs(), "--format", "srt"]
    assert cli(*command, "talks", "--out", "out").status == 0
    assert Path("out/a.1.srt").read_text() == cli(*command, "talks/a.1.wav").out
    assert Path("out/b/a.1.srt").read_text().splitlines()[2] == "mi"
    assert "add --force" in cli(*command, "talks", "--out", "out").err
    assert cli(*command, "talks", "--out", "out", "--force").status == 0
    assert "Add --out DIR" in cli(*command, "talks").err
    assert "2 inputs" in cli(*command, "talks/a.1.wav", "talks/b", "--out", "new").err


def test_a_manifest_needs_no_text_and_may_have_segments(cli, tone_runs, tmp_path):
    first, second = tone_words("do re"), tone_words("fa mi")
    soundfile.write("a.wav", np.concatenate([first, second]), 16_000)
    seconds = len(first) / 16_000
    rows = [
        {"id": f"../{n}", "audio": "a.wav", "offset": n * seconds, "duration": seconds}
        for n in (0, 1)
    ]
    manifest = write_manifest(tmp_path / "m.jsonl", rows)
    printed = cli("transcribe", tone_runs(), manifest, "--json").out
    found = map(json.loads, printed.splitlines())
    assert [(row["id"], row["text"]) for row in found] == [("../0", "do re"), ("../1", "fa mi")]
    Path("heard.jsonl").write_text(printed)
    clips = [u.clip for u in read_speech("heard.jsonl", "train")]
    assert [(clip.offset, clip.duration) for clip in clips] == [(0, seconds), (seconds, seconds)]
    cli("transcribe", tone_runs(), manifest, "--format", "vtt", "--out", "out")
    assert sorted(file.name for file in Path("out").iterdir()) == ["0.vtt", "1.vtt"]
    Path("m.csv").write_text("path\na.wav\n")
    Path("wav.scp").write_text("one a.wav\n")
    Path("files.txt").write_text("a.wav\n")
    done = cli("transcribe", tone_runs(), "m.csv", "wav.scp", "files.txt")
    assert done.out.splitlines() == [f"{name}\tdo re fa mi" for name in ("a.wav", "one", "a.wav")]


def test_a_listed_file_may_be_longer_than_an_utterance(cli, tone_runs, monkeypatch):
    for module in ("audio.reading", "speech.measuring"):
        monkeypatch.setattr(f"steadytrain.data.{module}.MAX_CLIP_SECONDS", 60)
    soundfile.write("a.wav", np.tile(tone_words("do re"), 110), 16_000)
    Path("files.txt").write_text("a.wav\n")
    assert cli("transcribe", tone_runs(), "files.txt").out.count("do re") > 100


def test_m4a(cli, tone_runs):
    write_m4a("memo.M4A", tone_words("mi do fa", 44_100), 44_100)
    result = cli("transcribe", tone_runs(), ".")
    assert (result.out, result.err) == ("./memo.M4A\tmi do fa\n", "")
    Path("two.m4a").write_bytes(Path("memo.M4A").read_bytes() * 2)
    assert "two.m4a is several M4A files" in cli("transcribe", tone_runs(), "two.m4a").err
    Path("list.m4a").write_text("ffconcat version 1.0\nfile memo.M4A\n")
    assert "Cannot read list.m4a as M4A" in cli("transcribe", tone_runs(), "list.m4a").err
