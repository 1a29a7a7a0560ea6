"""A file is read whole, whatever its header or its row says, or else it is named as damaged."""

import io
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from helpers import write_manifest
from shard_files import write_tar
from steadytrain import InputError
from steadytrain.data import Recording, read_audio, read_speech

RATE, SECONDS = 16_000, 6
CODECS = {"mp3": "libmp3lame", "flac": "flac", "wav": "pcm_s16le", "ogg": "libopus"}
# Noise and then a tone, so that a variable bit rate is far from that of the first frames.
AUDIO = 0.2 * np.sin(np.arange(SECONDS * RATE) / 9).astype("f4")
AUDIO[: 2 * RATE] = 0.2 * np.random.default_rng(0).standard_normal(2 * RATE)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Pipe:
    """Its writer cannot go back to fill in the header."""

    def __init__(self):
        self.content = io.BytesIO()
        self.write = self.content.write


def piped(kind):
    with av.open(pipe := Pipe(), "w", format=kind) as container:
        container.metadata["title"] = "cafe au lait"
        stream = container.add_stream(CODECS[kind], rate=RATE, layout="mono")
        if kind == "mp3":
            stream.codec_context.options = {"flags": "+qscale", "global_quality": "236"}
        frame = av.AudioFrame.from_ndarray(AUDIO[None], format="fltp", layout="mono")
        frame.rate = RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return pipe.content.getvalue()


def saved(kind):
    soundfile.write(content := io.BytesIO(), AUDIO, RATE, format=kind)
    return content.getvalue()


def lengths(name, content):
    """In seconds, as each kind of reader finds it."""
    Path(name).write_bytes(content)
    manifest = write_manifest(Path("m.jsonl"), [{"audio": name, "text": "a"}])
    shard = write_tar("a.tar", {name: content, "a.txt": "a"})
    clips = [name, *(read_speech(corpus, "train")[0].clip for corpus in (manifest, shard))]
    found = [*(read_audio(clip, RATE) for clip in clips), Recording(name).read(0, None, RATE)]
    return [len(audio) / RATE for audio in found]


@pytest.mark.parametrize("kind", CODECS)
def test_what_was_written_to_a_pipe_is_read_whole(kind):
    assert lengths(f"a.{kind}", piped(kind)) == pytest.approx([SECONDS] * 4, abs=0.15)


@pytest.mark.parametrize("kind", ["mp3", "flac"])
def test_a_tag_that_is_not_utf8_does_no_harm(kind):
    content = piped(kind).replace(b"cafe au", "café au".encode("latin-1"))
    assert b"\xe9 au" in content
    assert lengths(f"a.{kind}", content) == pytest.approx([SECONDS] * 4, abs=0.15)


@pytest.mark.parametrize("kind", ["mp3", "flac", "ogg"])
def test_joined_files_are_all_read(kind):
    assert lengths(f"a.{kind}", saved(kind) * 2) == pytest.approx([2 * SECONDS] * 4, abs=0.3)


@pytest.mark.parametrize("kind", ["wav", "aiff", "nist", "mp3", "flac", "ogg"])
def test_a_truncated_file_is_named(kind):
    Path(f"cut.{kind}").write_bytes((whole := saved(kind))[: len(whole) * 3 // 4])
    with pytest.raises(InputError, match=f"cut.{kind}"):
        read_audio(f"cut.{kind}", RATE)


def test_a_wav_that_holds_more_than_its_header_says_is_named():
    soundfile.write("a.wav", AUDIO[:RATE], RATE)
    Path("a.wav").write_bytes(Path("a.wav").read_bytes()[:44] + saved("wav")[44:])
    with pytest.raises(InputError, match=r"a\.wav is damaged: its header leaves out"):
        read_audio("a.wav", RATE)


def test_a_stated_duration_cuts_a_file_only_with_an_offset():
    soundfile.write("a.wav", AUDIO, RATE)
    row = {"audio_filepath": "a.wav", "text": "a", "duration": 2}
    for more, seconds in [({}, SECONDS), ({"offset": 0}, 2)]:
        (utterance,) = read_speech(write_manifest(Path("m.jsonl"), [row | more]), "train")
        assert len(read_audio(utterance.clip, RATE)) == seconds * RATE


def test_a_file_that_changes_after_it_was_listed_is_read_whole_or_named():
    soundfile.write("a.wav", AUDIO[: 3 * RATE], RATE)
    manifest = write_manifest(Path("m.jsonl"), [{"audio": "a.wav", "text": "a"}])
    (utterance,) = read_speech(manifest, "train")
    soundfile.write("a.wav", AUDIO, RATE)
    assert len(read_audio(utterance.clip, RATE)) == len(AUDIO)
    soundfile.write("a.wav", AUDIO[:RATE], RATE)
    with pytest.raises(InputError, match=r"a\.wav has 1\.00 s of the 3\.00 s"):
        read_audio(utterance.clip, RATE)
