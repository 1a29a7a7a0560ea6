"""`steadytrain check`."""

import json
import os

import numpy as np
import pytest
import soundfile
from PIL import Image

from helpers import read_rows, small, tone_words, write_manifest


def check(cli, *overrides):
    result = cli("check", *overrides, "--json")
    return result.status, json.loads(result.out)


def places(split):
    return {(problem["kind"], problem["line"]) for problem in split["problems"]}


def test_clean_data_has_totals_and_no_problem(cli, tones, tmp_path):
    status, found = check(cli, "recipe=asr_ctc", f"data.train={tones}")
    seconds = sum(soundfile.info(row["audio_filepath"]).duration for row in read_rows(tones))
    assert (status, found["train"]["samples"], found["train"]["problems"]) == (0, 40, [])
    assert found["train"]["seconds"] == pytest.approx(seconds)
    assert sum(bar["samples"] for bar in found["train"]["histogram"]) == 40
    assert "train: 40 samples" in cli("check", *small("asr_ctc", tones)).out
    assert not list(tmp_path.iterdir())


def test_every_problem_is_listed_with_its_line(cli, tones, tmp_path):
    sound = tone_words("do")
    for name, samples in {"silent": 0 * sound, "clipped": 9 * sound, "nan": np.nan * sound}.items():
        soundfile.write(f"{name}.wav", samples.clip(-1, 1), 16_000, "FLOAT")
    soundfile.write("cut.flac", np.tile(sound, 9), 16_000)
    os.truncate("cut.flac", 9000)
    (tmp_path / "junk.wav").write_text("junk")
    faults = [
        ("missing", {"audio_filepath": "gone.wav"}),
        ("unreadable", {"audio_filepath": "junk.wav"}),
        ("unreadable", {"audio_filepath": "cut.flac"}),
        ("silent", {"audio_filepath": "silent.wav"}),
        ("clipped", {"audio_filepath": "clipped.wav"}),
        ("non_finite", {"audio_filepath": "nan.wav"}),
        ("duration_mismatch", {"duration": 7}),
        ("empty_text", {"text": " "}),
        ("unalignable", {"text": "do " * 40}),
        ("duplicate_id", {"id": "u0"}),
        ("bad_row", {"offset": "x"}),
    ]
    rows = read_rows(tones)
    for line, (_, change) in enumerate(faults, 2):
        rows[line - 1] |= change
    train = write_manifest(tmp_path / "train.jsonl", rows)
    test = write_manifest(tmp_path / "test.jsonl", [rows[20] | {"text": "do xi"}])
    data = ["recipe=asr_ctc", f"data.train={train}", f"data.test={test}"]
    status, found = check(cli, *data)
    assert places(found["train"]) == {(kind, line) for line, (kind, _) in enumerate(faults, 2)}
    assert places(found["test"]) == {("overlap", 1), ("unknown_tokens", 1)}
    assert {problem["file"] for problem in found["train"]["problems"]} == {str(train)}
    assert status == cli.train("asr_ctc", *data[1:]).status == 2

    lenient = [*data, "data.skip_bad_samples=true"]
    run = cli.train("asr_ctc", *lenient[1:])
    assert check(cli, *lenient)[0] == run.status == 0
    assert "train.jsonl:2: There is no audio file" in run.err


@pytest.mark.parametrize(
    "overrides",
    [["tokenizer.kind=char", "model.subsampling=8"], ["data.hold_out=speakers"], ["data.test=no"]],
)
def test_the_status_is_that_of_training(cli, tones, tmp_path, overrides):
    rows = [row | {"text": f"{row['text']} do do"} for row in read_rows(tones)]
    data = f"data.train={write_manifest(tmp_path / 'm.jsonl', rows)}"
    status, found = check(cli, "recipe=asr_ctc", data, *overrides)
    assert status == cli.train("asr_ctc", data, *overrides).status == 2
    assert any(problem["refuses"] for split in found.values() for problem in split["problems"])


def test_images_have_class_counts_and_broken_ones_are_named(cli, tmp_path):
    names = ["train/cat/a", "train/cat/b", "train/dog/c", "train/dog/d", "test/cat/a"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(ord(name[-1])).integers(256, size=(16, 16), dtype=np.uint8)
        Image.fromarray(noise).save(f"{name}.png")
    os.truncate("train/dog/c.png", 100)
    os.truncate("train/dog/d.png", 3)
    status, found = check(cli, "recipe=dit", "data.root=.")
    assert (status, found["train"]["classes"]) == (2, {"cat": 2, "dog": 1})
    broken = {problem["file"][-5:]: problem["refuses"] for problem in found["train"]["problems"]}
    assert broken == {"c.png": False, "d.png": True}
    assert places(found["test"]) == {("overlap", None)}
