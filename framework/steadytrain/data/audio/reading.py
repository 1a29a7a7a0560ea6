"""Read and resample audio."""

import functools
import io
import json
import logging
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from http.client import HTTPException
from pathlib import Path
from types import ModuleType
from typing import IO, Any, Literal, NamedTuple
from urllib.request import urlopen

import numpy as np
import torch
from torch import Tensor

from steadytrain._util.paths import local_path
from steadytrain.data.audio import reading as external
from steadytrain.data.audio.ffmpeg import check_length
from steadytrain.data.audio.opening import RATES, sound_file
from steadytrain.data.formats.shards.members import Media, Member, open_member
from steadytrain.errors import InputError, abridge, import_extra

log = logging.getLogger(__name__)

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".opus", ".ogg", ".sph", ".m4a")
AUDIO_SUFFIX_PATTERN = f"(?:{'|'.join(map(re.escape, AUDIO_SUFFIXES))})"
MAX_CLIP_SECONDS = 1800
MOST_MISSING_SECONDS = 1.0
"""A listed duration may be rounded. If more is missing, so may be some of the speech."""
_BLOCK_SECONDS = 30
_WINDOWS = 8192  # resampled at once: they overlap, so their copy is far larger than the audio
MAX_BYTES = 2**31
_TIMEOUT_SECONDS = 60


class Clip(NamedTuple):
    """A segment of audio, in seconds. Without a duration, it runs to the end."""

    path: Path | str
    """The file, URL or shard. For a command, the folder to run it in; for a cut, its first file."""
    offset: float = 0.0
    duration: float | None = None
    channel: int | None = None
    """None averages all channels."""
    kind: Literal["file", "url", "command", "cut", "shard"] = "file"
    recipe: str = ""
    """The command, the JSON of the Lhotse cut, or the place in the shard."""
    extent: Literal["", "segment", "whole"] = ""
    """Internal, for a corpus's clip. A whole recording is read to its end, wherever that is now."""

    @property
    def is_whole(self) -> bool:
        return self.extent == "whole" and not self.offset

    @property
    def name(self) -> str:
        if self.kind == "shard":
            return Member.unpacked(str(self.path), self.recipe).name
        return f"the output of '{self.recipe}'" if self.kind == "command" else str(self.path)


def import_torchaudio() -> ModuleType:
    """Imported late, so that a broken torchaudio stops only what needs it."""
    try:
        import torchaudio
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(
            f"torchaudio does not load beside torch {torch.__version__} ({error}). This happens "
            "when only one is a CPU-only build, or their CUDA versions differ. Install both from "
            "one source, as with: pip uninstall torch torchaudio && pip install torch torchaudio"
        ) from None
    return torchaudio


def audio_files(folder: Path | str) -> list[Path]:
    """At any depth and in order of name, except hidden ones."""
    names = sorted(file.relative_to(folder) for file in Path(folder).glob("**/*") if file.is_file())
    names = [name for name in names if not any(part[0] == "." for part in name.parts)]
    audio = [name for name in names if name.suffix.lower() in AUDIO_SUFFIXES]
    if not audio:
        raise InputError(f"{folder} holds no file that ends in {', '.join(AUDIO_SUFFIXES)}.")
    if others := sorted(map(str, set(names) - set(audio))):
        log.info("Skipping files in %s that are not audio: %s", folder, abridge(others))
    return [Path(folder, name) for name in audio]


def audio_header(clip: Clip, is_thorough: bool = False) -> tuple[float, int]:
    """The duration in seconds and the sample rate of the whole recording."""
    with _opened(clip, is_thorough) as file:
        return file.frames / file.samplerate, file.samplerate


def _member_header(content: IO[bytes], name: str) -> tuple[float, int]:
    with sound_file(content, name, is_thorough=False) as file:
        return file.frames / file.samplerate, file.samplerate


AUDIO = Media("audio", AUDIO_SUFFIXES, _member_header)


def read_audio(clip: Clip | Path | str, sample_rate: int) -> Tensor:
    """Mono fp32 samples of a file or a clip. For a clip, only that segment is decoded."""
    samples, rate = read_channels(clip if isinstance(clip, Clip) else Clip(local_path(clip)))
    if samples.shape[1] > 1:
        return resample(torch.from_numpy(samples).mean(1), rate, sample_rate)
    return resample(torch.from_numpy(samples[:, 0]), rate, sample_rate)


def audio_blocks(clip: Clip) -> Iterator[Tensor]:
    """The whole recording in mono, a block at a time."""
    with _opened(clip, is_thorough=True) as file:
        rate, count = file.samplerate, 0
        while len(block := _next_frames(file, _BLOCK_SECONDS * rate)):
            count += len(block)
            if len(block) < _BLOCK_SECONDS * rate:
                check_length(clip.name, file.frames / rate, count / rate)
            yield torch.from_numpy(block).mean(1)
        check_length(clip.name, file.frames / rate, count / rate)


def read_channels(clip: Clip) -> tuple[np.ndarray, int]:
    """As stored: (samples, channels), and the sample rate."""
    if clip.kind == "cut":
        return external.load_cut(clip.recipe, clip.name)
    duration = None if clip.is_whole else clip.duration
    with _opened(clip, is_thorough=duration is None) as file:
        rate = file.samplerate
        if (duration or file.frames / rate - clip.offset) > MAX_CLIP_SECONDS:
            raise InputError(too_long(clip.name))
        if (clip.channel or 0) >= file.channels:
            raise InputError(f"{clip.name} has only {file.channels} channels. Fix the channel.")
        left = file.frames - (file.seek(round(clip.offset * rate)) if clip.offset else 0)
        count = -1 if duration is None else round(duration * rate)
        samples = _next_frames(file, count := left if count < 0 else min(count, left))
    check_length(clip.name, clip.offset + count / rate, clip.offset + len(samples) / rate)
    if not len(samples):
        raise InputError(
            f"{clip.name} holds no audio at {clip.offset:g} s. Check the offset and duration."
        )
    if clip.extent and (clip.duration or 0) - len(samples) / rate > MOST_MISSING_SECONDS:
        raise InputError(
            f"{clip.name} has {len(samples) / rate:.2f} s of the {clip.duration:.2f} s that are "
            "listed for it. Restore the file. If it is right, fix its row, or run 'steadytrain "
            "cache --clear indexes'."
        )
    return (samples if clip.channel is None else samples[:, [clip.channel]]), rate


def _next_frames(file: Any, count: int) -> np.ndarray:
    # Or soundfile seeks after each read, which garbles MP3 and decodes some FLAC again.
    file.seekable = lambda: False
    samples = np.empty((count, file.channels), np.float32)
    return samples[: file.buffer_read_into(samples, "float32")]


def too_long(name: str) -> str:
    return f"The utterance in {name} is over {MAX_CLIP_SECONDS // 60} minutes long. Segment it."


def resample(audio: Tensor, rate: int, new_rate: int) -> Tensor:
    if rate == new_rate:
        return audio
    # torchaudio's filter, as one matmul: its convolution would be set up again for each length.
    sinc = _resampler(rate, new_rate)
    if sinc.orig_freq == sinc.new_freq:
        return audio
    padded = torch.nn.functional.pad(audio, (sinc.width, sinc.width + sinc.orig_freq))
    windows = padded.unfold(-1, sinc.kernel.shape[-1], sinc.orig_freq)
    with torch.autocast(audio.device.type, enabled=False):
        parts = [part.contiguous() @ sinc.kernel[:, 0].T for part in windows.split(_WINDOWS, -2)]
    return torch.cat(parts, -2).flatten(-2)[
        ..., : -(-audio.shape[-1] * sinc.new_freq // sinc.orig_freq)
    ]


@functools.lru_cache(maxsize=32)
def _resampler(rate: int, new_rate: int) -> Any:
    # The filter's size is the product of the reduced ratio's terms: gigabytes for 44,101 Hz.
    # A ratio of smaller terms changes the speed by under 0.1%.
    ratio = Fraction(rate, new_rate).limit_denominator(1000)
    return import_torchaudio().transforms.Resample(ratio.numerator, ratio.denominator)


@contextmanager
def _opened(clip: Clip, is_thorough: bool) -> Iterator[Any]:
    source: Any = clip.path
    with ExitStack() as stack:
        if clip.kind == "shard":
            source = stack.enter_context(open_member(Member.unpacked(str(source), clip.recipe)))
        elif clip.kind == "command":
            source = external.run_command(clip.recipe, str(clip.path))
        elif clip.kind == "url":
            source = external.download(str(clip.path))
        elif not os.path.isfile(source):  # noqa: PTH113 (it never raises)
            local_path(source)  # may raise a more specific error
            raise InputError(f"There is no audio file {source}. Fix the path.")
        source = os.fspath(source) if isinstance(source, Path) else source
        yield stack.enter_context(sound_file(source, clip.name, is_thorough))


def run_command(command: str, folder: str) -> io.BytesIO:
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, shell=True, cwd=folder, **pipes) as process:  # type: ignore[call-overload]
        output = _bounded(process.stdout, f"The output of '{command}'")
    if process.returncode:
        raise InputError(f"'{command}' exited with status {process.returncode} in {folder}.")
    return output


def download(url: str) -> io.BytesIO:
    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            return _bounded(response, url)
    except (OSError, ValueError, HTTPException) as error:
        raise InputError(f"Cannot fetch {url} ({error}).") from None


def import_lhotse() -> ModuleType:
    return import_extra("lhotse", "lhotse", "A cut that is mixed, padded or transformed")


def load_cut(text: str, name: str) -> tuple[np.ndarray, int]:
    lhotse = import_lhotse()
    try:
        cut = lhotse.cut.set.deserialize_cut(json.loads(text))
        # Its other backends put file names into shell commands.
        with lhotse.audio_backend("LibsndfileBackend"):
            return np.ascontiguousarray(cut.load_audio().T, np.float32), cut.sampling_rate
    except Exception as error:  # Lhotse raises many exception types for a bad manifest
        reason = (str(error).splitlines() or [type(error).__name__])[0][:200]
        raise InputError(f"Lhotse cannot load the cut of {name} ({reason}).") from None


def _bounded(stream: IO[bytes], name: str) -> io.BytesIO:
    content = io.BytesIO()
    while chunk := stream.read(2**20):
        if content.write(chunk) and content.tell() > MAX_BYTES:
            raise InputError(f"{name} is over {MAX_BYTES // 2**30} GiB. Segment it.")
    content.seek(0)
    return content


class Recording:
    """A file, or samples with their sample rate. Read in order, as seeking in MP3 is not exact."""

    def __init__(
        self,
        audio: Path | str | Tensor | np.ndarray,
        rate: int | None = None,
        language: str | None = None,
    ) -> None:
        self.language = language
        """The spoken language, if a manifest states it."""
        self._held, self._held_from = torch.zeros(0), 0
        self._blocks: Iterator[Tensor] = iter([])
        if isinstance(audio, Path | str):
            self.name, self._blocks = str(audio), audio_blocks(Clip(audio))
            self.seconds, self._rate = audio_header(Clip(audio), is_thorough=True)
            return
        if not isinstance(audio, Tensor | np.ndarray):
            raise InputError(f"Give one path or one array, not a {type(audio).__name__}.")
        samples = torch.as_tensor(audio if isinstance(audio, Tensor) else audio.copy()).squeeze()
        if not (samples.ndim == 1 and len(samples) and samples.is_floating_point()):
            raise InputError("Give the samples of one channel, as floats from -1 to 1.")
        if rate not in RATES:
            raise InputError("Give the sample_rate of the samples, such as 16000.")
        self.name, self._held, self._rate = "the audio", samples.float().cpu(), int(rate or 0)
        self.seconds = len(samples) / self._rate

    def read(self, offset: float, duration: float | None, sample_rate: int) -> Tensor:
        """`offset` must not precede the last read."""
        start = round(offset * self._rate)
        count = round((duration or self.seconds - offset) * self._rate)
        while self._held_from + len(self._held) < start + count:
            if (block := next(self._blocks, None)) is None:
                break
            self._held = torch.cat([self._held, block])
        self._held, self._held_from = self._held[start - self._held_from :], start
        part = self._held[:count] if len(self._held) else torch.zeros(count)
        return resample(part, self._rate, sample_rate)
