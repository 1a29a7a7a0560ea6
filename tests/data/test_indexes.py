"""A large corpus is read once, and again only when something that it depends on changes."""

import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from helpers import Forked, write_manifest
from shard_files import as_shards, sound, spoken, write_tar
from steadytrain import InputError
from steadytrain._util.paths import cache_folder
from steadytrain.data import SpeechDataConfig, TextConfig, read_speech
from steadytrain.data.formats.shards import scans
from steadytrain.data.speech import corpus, measuring


@pytest.fixture(autouse=True)
def readings(tmp_path, monkeypatch):
    """Gains an entry when a corpus is read. Any with over five utterances counts as large."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for module in ("data.speech.index", "batching.identity"):
        monkeypatch.setattr(f"steadytrain.{module}.MANY_SAMPLES", 5)
    for name in ("speech.measuring._CHUNK_ROWS", "speech.utterances._ROWS_AT_ONCE"):
        monkeypatch.setattr(f"steadytrain.data.{name}", 3)
    calls = []
    monkeypatch.setattr(
        corpus, "ListingReader", lambda *a: calls.append(a[0]) or measuring.ListingReader(*a)
    )
    return calls


@pytest.fixture
def manifest():
    Path("audio").mkdir()
    for number in range(10):
        Path(f"audio/{number}.flac").write_bytes(sound(number, 800 * (number + 1)))
    os.utime("audio", (0, 0))
    splits = ["train", "train", "test"]
    rows = [
        {"audio": f"audio/{n}.flac", "text": f"É {n}", "split": splits[n % 3]} for n in range(10)
    ]
    return write_manifest(Path("m.jsonl"), rows)


def read(path, text=None, **keys):
    return read_speech(path, "train", config=SpeechDataConfig(**keys), text=text)


def is_mapped(array):
    return isinstance(array, np.memmap) or (isinstance(array, np.ndarray) and is_mapped(array.base))


def test_the_index_gives_the_same_utterances_and_warnings(manifest, readings, caplog):
    first, warnings = read(manifest, max_seconds=0.48), caplog.messages[-1]
    caplog.clear()
    again = read(manifest, max_seconds=0.48)
    assert len(readings) == 1 and list(again) == list(first)
    assert list(again.texts()) == [f"É {n}" for n in (0, 1, 3, 4, 6, 7)]
    assert caplog.messages == [warnings] and "over data.max_seconds" in warnings
    assert again.characters() == set("É 013467") and again.words()["É"] == 6
    part = again.only(np.arange(6) > 3)
    assert (part.characters(), part[-1], len(part.most_ctc_frames())) == (set("É 67"), again[5], 2)


def test_a_pass_over_the_corpus_is_made_once_and_mapped(manifest):
    passes = []
    for _ in range(2):
        found = read(manifest).cached("key", lambda: passes.append(1) or {"a": np.arange(3)})
    assert passes == [1] and is_mapped(found["a"]) and found["a"].tolist() == [0, 1, 2]


def test_each_change_is_noticed(manifest):
    assert read(manifest).characters() >= {"É"}
    assert read(manifest, TextConfig(case="lower"))[0].text == "é 0"
    manifest.write_text(manifest.read_text().replace("\\u00c9", "A"))
    assert "É" not in read(manifest).characters()
    Path("audio/0.flac").rename("0.flac")
    with pytest.raises(InputError, match="There is no audio file"):
        read(manifest)
    assert len(read(manifest, skip_bad_samples=True)) == 6
    os.utime("audio", (1, 1))
    Path("0.flac").rename("audio/0.flac")
    assert len(read(manifest, skip_bad_samples=True)) == 7


def test_paths_from_the_working_directory_follow_it(manifest, monkeypatch):
    manifest = manifest.absolute()
    for folder in (Path("clean").absolute(), Path("noisy").absolute()):
        shutil.copytree(manifest.with_name("audio"), folder / "audio", copy_function=shutil.copy)
    shutil.rmtree("audio")
    for name in ("clean", "noisy"):
        monkeypatch.chdir(manifest.with_name(name))
        assert read(manifest)[0].clip.path == str(Path("audio/0.flac").absolute())


def test_only_a_changed_shard_is_scanned_again(monkeypatch, readings):
    for number in range(3):
        write_tar(f"set/{number}.tar", spoken(*(f"{number}{word}" for word in "abc")))
    scanned, scan = [], scans.scan_tar
    monkeypatch.setattr(scans, "scan_tar", lambda *a: scanned.append(Path(a[0]).name) or scan(*a))
    assert is_mapped(read("set").seconds) and len(read("set")) == 9 and len(readings) == 1
    assert read("set", TextConfig(case="upper"))[0].text == "0A"
    write_tar("set/1.tar", spoken("new"))
    assert "new" in read("set").texts()
    assert scanned == ["0.tar", "1.tar", "2.tar", "1.tar"]


def test_a_damaged_or_unwritable_cache_only_costs_time(manifest, monkeypatch, caplog):
    expected = list(read(manifest))
    (file,) = cache_folder("indexes").glob("*/index.safetensors")
    os.truncate(file, 900)
    assert list(read(manifest)) == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(manifest.absolute()))
    assert list(read(manifest)) == expected and "The index is not cached" in caplog.text


def test_of_two_launches_one_scans_in_parallel_and_one_indexes(tones, cli, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(scans, "_BYTES_WORTH_A_PROCESS", 1)
    monkeypatch.setattr(scans, "_cores", lambda: 2)
    scan, save = scans.Scans.scan, corpus.Index._store

    def noting(name, function):
        def noted(*arguments):
            with Path(name).open("a") as file:
                print(os.getpid(), file=file)
            return function(*arguments)

        return noted

    monkeypatch.setattr(scans.Scans, "scan", noting("scans", scan))
    monkeypatch.setattr(corpus.Index, "_store", noting("indexes", save))
    settings = [*cli.small("asr_ctc"), f"data.train={as_shards(tones, Path('set'), 'tar')}"]
    settings.append("trainer.max_steps=1")
    runs = [Forked(["train", *settings, f"run.dir={name}"], f"{name}.log") for name in "ab"]
    assert [run.wait() for run in runs] == [0, 0]
    scanners = Path("scans").read_text().split()
    assert (len(scanners), len(set(scanners))) == (4, 2)
    assert len(Path("indexes").read_text().split()) == 1
    assert Path("a/model.safetensors").read_bytes() == Path("b/model.safetensors").read_bytes()
