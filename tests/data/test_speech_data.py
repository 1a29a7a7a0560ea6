"""Manifests, the Sphinx layout, and audio."""

import gzip
import json

import numpy as np
import pytest
import soundfile
import torch
import torchaudio
from hypothesis import given
from hypothesis import strategies as st

from helpers import REPO, write_manifest
from steadytrain import InputError
from steadytrain.data import (
    Clip,
    MemoryCache,
    SpeechDataConfig,
    TextConfig,
    read_audio,
    read_speech,
    resample,
)
from steadytrain.data.speech import measuring as headers

SHARED = REPO.parent / "shared/data"
RAMP = np.linspace(-0.5, 0.5, 16_000, dtype=np.float32)
ROWS = [
    {"audio_filepath": "audio/a b.wav", "text": "café one", "id": "first"},
    {"audio_filepath": "audio/a b.wav", "text": "two", "offset": 0.5, "duration": 0.25},
]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    (folder / "audio").mkdir()
    soundfile.write(folder / "audio/a b.wav", RAMP, 16_000, "FLOAT")
    soundfile.write(folder / "audio/empty.wav", RAMP[:0], 16_000)
    (folder / "audio/junk.wav").write_text("not audio")
    return folder


def read(folder, content):
    (folder / "m.json").write_bytes(content)
    return [(u.id, u.clip, u.text) for u in read_speech(folder / "m.json", "train")]


def test_a_manifest_with_offsets(folder):
    (first_id, whole, text), (second_id, part, _) = read(folder, CLEAN.encode())
    assert (first_id, second_id, text) == ("first", "audio/a b.wav@0.5", "café one")
    assert whole.duration == 1
    assert np.array_equal(read_audio(part, 16_000), RAMP[8000:12_000])
    assert len(read_audio(part, 8000)) == 2000


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.replace("\n", "\r").rstrip().encode(),
        CLEAN.replace("é o", "e\u0301 \u00a0 o").encode(),
        CLEAN.replace('"text"', '"Text "').replace("0.25", '"0.25"').encode(),
    ],
)
def test_a_manifest_as_people_save_it(folder, content):
    assert read(folder, content) == read(folder, CLEAN.encode())


def test_paths_with_backslashes_or_under_a_root(folder, tmp_path):
    manifest = write_manifest(
        tmp_path / "m.jsonl", [{"audio_filepath": "audio\\a b.wav", "text": "a"}]
    )
    assert (
        read_speech(manifest, "train", config=SpeechDataConfig(root=folder))[0].clip.path
        == f"{folder}/audio/a b.wav"
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"audio_filepath": "gone.wav"}, "There is no audio file .*gone.wav"),
        ({"audio_filepath": "audio/junk.wav"}, "Cannot read .*junk.wav as audio"),
        ({"audio_filepath": "audio/empty.wav"}, ".*empty.wav holds no audio"),
        ({"offset": 3}, ".* ends at 1.00 s"),
        ({"duration": -1}, "the duration should be seconds"),
        ({"duration": "soon"}, "the duration should be seconds"),
        ({"text": None}, "the text is null"),
        ({"text": "a\0"}, "remove its invalid character"),
        ('{"text": "a"}', "no column holds the audio"),
        ("a.wav,hello", "the line is not JSON"),
        ("[" * 100_000, "the line is not JSON"),
        ("x" * 1_000_001, "the line is over 1,000,000 characters"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named(folder, change, message):
    line = change if isinstance(change, str) else json.dumps(ROWS[0] | change)
    with pytest.raises(InputError, match=f"m.json:4: {message}"):
        read(folder, f"{CLEAN}\n{line}\n".encode())


def test_a_rounded_duration_is_named_and_a_file_that_lacks_more_is_refused(folder, caplog):
    assert read(folder, json.dumps(ROWS[1] | {"duration": 1}).encode())[0][1].duration == 0.5
    assert "m.json:1" in caplog.text
    with pytest.raises(InputError, match=r"m.json:1: the duration is 9.00 s, but .* has 0.50 s"):
        read(folder, json.dumps(ROWS[1] | {"duration": 9}).encode())


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(), st.lists
)
KEYS = st.sampled_from(["audio_filepath", "text", "id", "offset", "duration", "speaker"])


@given(
    st.binary() | st.dictionaries(KEYS, JSON_VALUES).map(lambda d: json.dumps(ROWS[0] | d).encode())
)
def test_any_manifest_gives_readable_samples_or_our_error(folder, content):
    try:
        lengths = [len(read_audio(clip, 16_000)) for _, clip, _ in read(folder, content)]
    except InputError as error:
        assert str(folder) in str(error)
    else:
        assert all(lengths)


@pytest.mark.parametrize("suffix", ["wav", "flac"])
def test_the_sphinx_layout(tmp_path, suffix):
    for path in ("etc", "wav/set/ann"):
        (tmp_path / path).mkdir(parents=True)
    for name in "ab":
        soundfile.write(tmp_path / f"wav/set/ann/{name}.{suffix}", RAMP, 16_000)
    (tmp_path / "etc/x_train.fileids").write_text("set/ann/a\r\nset\\ann\\b\r\n")
    transcription = tmp_path / "etc/x_train.transcription"
    transcription.write_text("<s> YES  NO </s> (a)\nGO (b)\n")
    found = [(u.id, u.text, u.speaker) for u in read_speech(tmp_path, "train")]
    assert found == [("a", "YES NO", "ann"), ("b", "GO", "ann")]
    assert list(read_speech(transcription, "test")) == list(read_speech(tmp_path, "train"))
    assert read_speech(tmp_path, "test", required=False) is None

    (tmp_path / f"wav/set/ann/b.{suffix}").unlink()
    with pytest.raises(InputError, match=r"x_train\.fileids:2: There is no audio file"):
        read_speech(tmp_path, "train")
    transcription.write_text("GO (b)\nYES (a)\n")
    with pytest.raises(InputError, match=r"transcription:1: the line should end with \(a\)"):
        read_speech(tmp_path, "train")


def test_the_audio_cache_is_bounded(folder):
    cache = MemoryCache(0.1)  # room for one clip of 64 kB
    first, second = Clip(folder / "audio/a b.wav"), Clip(folder / "audio/a b.wav", 0.1)

    def cached(clip):
        return cache.get(clip, lambda: read_audio(clip, 16_000))

    assert cached(first) is cached(first)
    assert cached(second) is not cached(second)
    assert torch.equal(cached(second), cached(first)[1600:])


@pytest.mark.parametrize("length", [1, 999, 100_000])
@pytest.mark.parametrize("rates", [(90, 100), (110, 100), (44_100, 16_000), (8_000, 16_000)])
def test_resampling_is_torchaudios(rates, length):
    audio = torch.randn(length)
    expected = torchaudio.transforms.Resample(*rates)(audio)
    torch.testing.assert_close(resample(audio, *rates), expected, atol=1e-5, rtol=0)


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the real corpora in ../shared/data")
def test_real_corpora():
    train, test = (read_speech(SHARED / "an4", split) for split in ("train", "test"))
    assert (len(train), len(test), sum(len(u.text.split()) for u in test)) == (948, 130, 773)
    assert not {u.speaker for u in train} & {u.speaker for u in test}


@pytest.mark.parametrize(
    ("name", "rate", "options", "tolerance"),
    [
        ("a.wav", 8000, {"subtype": "PCM_U8"}, 0.02),
        ("a.wav", 44_100, {"subtype": "PCM_24"}, 0.005),
        ("a.wav", 44_101, {"subtype": "DOUBLE"}, 0.05),
        ("a.sph", 16_000, {"format": "NIST"}, 0.001),
        ("a.sph", 8000, {"format": "NIST", "subtype": "ULAW"}, 0.02),
        ("a.mp3", 48_000, {}, 0.05),
        ("a.opus", 48_000, {"format": "OGG", "subtype": "OPUS"}, 0.05),
    ],
)
def test_any_rate_depth_and_codec_gives_the_same_audio(tmp_path, name, rate, options, tolerance):
    def tone(rate):
        return 0.3 * np.sin(2 * np.pi * 200 * np.arange(rate) / rate)

    soundfile.write(
        tmp_path / name, np.stack([1.5 * tone(rate), tone(rate) / 2], 1), rate, **options
    )
    found = read_audio(Clip(tmp_path / name), 16_000).numpy()
    assert np.abs(found - tone(16_000)[: len(found)])[1000:15_000].max() < tolerance


@pytest.mark.parametrize(("duration", "count"), [(0.25, 250), (None, 500), (9, 500), (-1, 500)])
def test_a_clip_ends_with_its_duration_or_its_file(tmp_path, duration, count):
    ramp = np.arange(1000, dtype=np.float32) / 1000
    soundfile.write(path := tmp_path / "a.wav", ramp, 1000, "FLOAT")
    assert np.array_equal(read_audio(Clip(path, 0.5, duration), 1000), ramp[500:][:count])


@pytest.mark.parametrize(
    ("settings", "text", "expected"),
    [
        ({}, "It\u2019s \u201ce\u0301\u201d\u00a0 A\u200b.", 'It\'s "é" A.'),
        ({"case": "lower", "punctuation": "remove"}, "«L\u2019ÉTÉ», 'so-so'!", "l'été so so"),
        ({"punctuation": "remove"}, "你好\uff0c世界。नमस्ते।", "你好世界नमस्ते"),
        ({"accents": "remove"}, "café йод がぎ हिंदी 한국", "cafe йод がぎ हिंदी 한국"),
        ({"unicode": "NFKC", "replace": {"<unk>": ""}}, "\ufb01ne <unk> \uff21", "fine A"),
    ],
)
def test_normalisation_harms_no_script(settings, text, expected):
    assert TextConfig(**settings).normalize(text) == expected


def test_durations_are_probed_once_and_an_edited_file_is_noticed(tmp_path, monkeypatch):
    for name in "ab":
        soundfile.write(tmp_path / f"{name}.wav", RAMP, 16_000)
    manifest = write_manifest(tmp_path / "m", [{"audio": f"{n}.wav", "text": n} for n in "ab"])
    assert read_speech(manifest, "train").seconds.tolist() == [1, 1]
    probed, probe = [], headers.audio_header
    monkeypatch.setattr(headers, "audio_header", lambda clip: probed.append(clip) or probe(clip))
    soundfile.write(tmp_path / "b.wav", RAMP[:8000], 16_000)
    assert read_speech(manifest, "train").seconds.tolist() == [1, 0.5]
    assert [clip.path for clip in probed] == [f"{tmp_path}/b.wav"]


def test_input_past_a_limit_is_refused(folder, tmp_path):
    with pytest.raises(InputError, match="unpacks to over 500 times"):
        read(folder, gzip.compress(b"\n" * 40_000_000))
    with pytest.raises(InputError, match="damaged or truncated"):
        read(folder, gzip.compress(CLEAN.encode())[:-9])
    with (tmp_path / "huge.csv").open("w") as file:
        file.write("audio,text\n")
        file.truncate(9 * 2**30)
    with pytest.raises(InputError, match="over 8 GiB"):
        read_speech(tmp_path / "huge.csv", "train")
    soundfile.write(folder / "long.flac", np.zeros(1000 * 1801, np.int16), 1000)
    with pytest.raises(InputError, match="over 30 minutes"):
        read(folder, b'{"audio": "long.flac", "text": ""}')
    assert read(folder, b'{"audio": "long.flac", "text": "a", "offset": 1800}')[0][1].duration == 1
