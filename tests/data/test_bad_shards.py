"""A bad shard or sample is named, with the fix."""

import os
import sys
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import write_manifest
from shard_files import picture, sound, spoken, write_parquet, write_tar
from steadytrain import InputError
from steadytrain.data import SpeechDataConfig, read_audio, read_images, read_speech
from steadytrain.errors import MachineError


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path, **keys):
    return read_speech(path, "train", config=SpeechDataConfig(**keys))


def rows(count=3):
    return [{"audio": {"bytes": sound(n), "path": f"{n}.flac"}, "text": "a"} for n in range(count)]


def test_a_tar_that_is_cut_anywhere_is_refused():
    with tarfile.open(path := write_tar("a.tar", spoken("one", "two"))) as tar:
        starts = [member.offset for member in tar]
        end = tar.offset
    content = path.read_bytes()
    for size in [*starts, *(start + 100 for start in starts), 2000, end]:
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=r"a\.tar is truncated.*Download or write it again"):
            read(path)


def test_a_damaged_header_or_a_joined_tar_hides_no_sample():
    content = write_tar("a.tar", spoken("one", "two")).read_bytes()
    for name, damaged in {
        "b.tar": content.replace(b"two.flac", b"twx.flac"),
        "c.tar": content * 2,
    }.items():
        Path(name).write_bytes(damaged)
        with pytest.raises(InputError, match="is not a member"):
            read(name)


def test_truncated_parquet():
    path = write_parquet("a.parquet", rows())
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"a\.parquet as Parquet.*truncated.*download it again"):
        read(path)


@pytest.mark.parametrize(
    ("name", "mode", "command"),
    [("a.tar.gz", "gz", "gunzip"), ("a.tar", "xz", "unxz"), ("a.tar.bz2", "bz2", "bunzip2")],
)
@pytest.mark.parametrize("reader", [read_speech, read_images])
def test_a_compressed_tar(name, mode, command, reader):
    path = write_tar(f"set/{name}", spoken("one"), f"w:{mode}")
    for given_path in (path, path.parent):
        with pytest.raises(InputError, match=f"{name} is compressed.*with {command}"):
            reader(given_path, "train")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({}, "it has no transcript. Add a .txt member"),
        ({"bad.json": {"said": "a"}}, "it has no transcript.*data.text_column to one of: said"),
        ({"bad.json": "{"}, "bad.json is not JSON"),
        ({"bad.json": "[]"}, "bad.json should hold one object"),
        ({"bad.txt": "é".encode("cp1252")}, "bad.txt is not utf-8 text"),
        ({"bad.txt": "a" * 1_000_001}, "bad.txt has 1,000,001 bytes, and the limit"),
        ({"bad.txt": "a", "bad.flac": b"junk"}, "Cannot read .* as audio"),
    ],
)
def test_a_bad_sample_is_named_by_shard_and_key(members, message, caplog):
    path = write_tar("a.tar", {"bad.flac": sound()} | members | spoken("one"))
    with pytest.raises(InputError, match=rf"a\.tar \(bad\.flac\): {message}"):
        read(path)
    assert list(read(path, skip_bad_samples=True).texts()) == ["one"]
    assert "a.tar (bad.flac)" in caplog.text


def test_a_bad_row_is_named():
    table = rows()
    table[1]["text"], table[2]["audio"]["bytes"] = None, b"junk"
    with pytest.raises(InputError, match=r"\(row 1, 1.flac\): the text is null.*\(row 2, 2.flac\)"):
        read(write_parquet("a.parquet", table))
    table = [{"image": content, "label": "a"} for content in (picture(), b"junk")]
    with pytest.raises(InputError, match=r"Cannot read the image .*b.parquet \(row 1\)"):
        read_images(write_parquet("b.parquet", table), "train")


def test_a_member_that_nemo_lists_is_missing():
    write_tar("audio_0.tar", {"a.flac": sound()})
    table = [
        {"audio_filepath": f"{n}.flac", "text": "a", "shard_id": i} for i, n in enumerate("ab")
    ]
    with pytest.raises(InputError, match=r"m.json:2: b.flac is not in the tar numbered 1"):
        read(write_manifest(Path("m.json"), table))


@pytest.mark.parametrize(
    ("kind", "message"),
    [(tarfile.REGTYPE, "has 2,147,483,648 bytes, and the limit"), (tarfile.XHDTYPE, "claims")],
)
def test_a_stated_size_is_checked_before_it_is_read(kind, message):
    member = tarfile.TarInfo("a.flac")
    member.size, member.type = 2**31, kind
    Path("a.tar").write_bytes(member.tobuf())
    os.truncate("a.tar", 2**31 + 10_240)  # a hole, which takes no space
    with pytest.raises(InputError, match=message):
        read("a.tar")


@pytest.mark.parametrize("seeds", [range(4), [0] * 4])
def test_a_row_group_is_held_to_the_limit_even_if_it_repeats_a_value(seeds, monkeypatch):
    monkeypatch.setattr(
        "steadytrain.data.formats.shards.parquet.MAX_ROW_GROUP_BYTES", 3 * len(sound())
    )
    with pytest.raises(InputError, match="has a row group of over"):
        read(write_parquet("a.parquet", [{"audio": sound(n), "text": "a"} for n in seeds]))


def test_a_link_is_not_followed():
    Path("secret.txt").write_text("secret")
    with tarfile.open(write_tar("a.tar", {"a.flac": sound()}), "a") as tar:
        link = tarfile.TarInfo("a.txt")
        link.type, link.linkname = tarfile.SYMTYPE, "secret.txt"
        tar.addfile(link)
    with pytest.raises(InputError, match=r"a\.txt is a link"):
        read("a.tar")


def test_other_parquet_files_say_what_they_need(monkeypatch):
    write_parquet("a.parquet", [{"audio": {"array": [0.1], "sampling_rate": 8000}, "text": "a"}])
    with pytest.raises(InputError, match=r"lists of numbers.*cast_column\('audio', Audio"):
        read("a.parquet")
    write_parquet("b.parquet", [{"noisy": sound(), "clean": sound(1), "text": "a"}])
    with pytest.raises(InputError, match=r"any of: noisy, clean\. Set data\.audio_column"):
        read("b.parquet")
    assert len(read("b.parquet", audio_column="clean")) == 1
    path = write_parquet("c.parquet", rows())
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match="'parquet' extra"):
        read(path)


def test_a_changed_shard_is_noticed():
    (before,) = read(path := write_tar("a.tar", spoken("one")))
    size, time = path.stat().st_size, path.stat().st_mtime_ns
    os.utime(write_tar(path, spoken("two")), ns=(time + 1000, time + 1000))
    assert path.stat().st_size == size
    with pytest.raises(MachineError, match=r"a\.tar has changed since it was indexed"):
        read_audio(before.clip, 16_000)
    assert list(read(path).texts()) == ["two"]


@pytest.mark.parametrize("name", ["a.tar", "a.parquet"])
def test_any_damage_gives_samples_or_our_error(name):
    write = (
        write_tar(name, spoken("one", "two")) if name == "a.tar" else write_parquet(name, rows())
    )
    content = write.read_bytes()
    places = st.integers(0, 700) | st.integers(len(content) - 1200, len(content) - 1)

    @given(st.dictionaries(places, st.integers(0, 255), min_size=1, max_size=4))
    def check(changes):
        path = Path(f"{hash(tuple(changes.items()))}{name}")
        path.write_bytes(bytes(changes.get(place, byte) for place, byte in enumerate(content)))
        try:
            assert all(len(read_audio(utterance.clip, 16_000)) for utterance in read(path))
        except InputError as error:
            assert path.name in str(error)

    check()


@pytest.mark.parametrize(
    ("names", "lacking"),
    [(["000", "001", "003"], 2), (["00000-of-00003", "00001-of-00003"], 2)],
)
def test_an_incomplete_set_is_refused_unless_its_shards_are_named(tmp_path, names, lacking):
    files = [write_tar(tmp_path / f"set/train-{name}.tar", spoken(name)) for name in names]
    for path in (tmp_path / "set", tmp_path / "set/train-*.tar"):
        with pytest.raises(InputError, match=f"lacks number {lacking}"):
            read_speech(path, "train")
    assert len(read_speech(files, "train")) == len(names)
