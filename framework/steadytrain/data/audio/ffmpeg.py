"""FFmpeg's decoders, for M4A and for files that libsndfile would read only in part."""

import functools
import io
import math
import mmap
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import soundfile

from steadytrain.data.cache import file_stamp
from steadytrain.errors import InputError

Source = str | IO[bytes]
"""A path, or an open file."""

_MOST_BYTES_IN_MEMORY = 2**31


class _Mapped(mmap.mmap):
    def seek(self, offset: int, whence: int = 0) -> Any:  # type: ignore[override]
        """libsndfile seeks past the end, which a file allows and a map does not."""
        return super().seek(min((0, self.tell(), len(self))[whence] + offset, len(self)))


def decoded(source: Source, container: str, name: str) -> Any:
    """As an open sound file. A path's is a temporary one on disk, as it may not fit in memory."""
    if isinstance(source, str):
        samples = _on_disk(source, container, file_stamp(source))
        return _Mapped(samples.fileno(), 0, access=mmap.ACCESS_READ)  # with a position of its own
    _decode(source, container, in_memory := io.BytesIO(), name, _MOST_BYTES_IN_MEMORY)
    in_memory.seek(0)
    return in_memory


def mp3_seconds(source: Source, name: str) -> tuple[float, bool]:
    """The length of all its frames, and whether a header states a length. Nothing is decoded."""
    with _demuxing(source, "mp3", name) as (stream, packets):
        ticks = sum(packet.duration or 0 for packet in packets)
        # Only that header gives the encoder's delay, which is what the stream starts at.
        return float((ticks - (stream.start_time or 0)) * stream.time_base), bool(stream.start_time)


@functools.lru_cache(maxsize=2)  # a manifest's segments of one recording follow each other
def _on_disk(path: str, container: str, stamp: str) -> IO[bytes]:
    samples = tempfile.TemporaryFile()  # noqa: SIM115 (closed when the cache drops it)
    _decode(path, container, samples, path)
    samples.flush()
    return samples


def _decode(
    source: Source, container: str, samples: IO[bytes], name: str, most_bytes: float = math.inf
) -> None:
    with _demuxing(source, container, name) as (stream, packets), ExitStack() as stack:
        sink = None
        for frame in _as_floats(_frames(packets)):
            block = frame.to_ndarray().T
            if sink is None:
                sizes = frame.sample_rate, block.shape[1]
                sink = soundfile.SoundFile(samples, "w", *sizes, "FLOAT", format="W64")
                stack.enter_context(sink)
            sink.write(block)
            if samples.tell() > most_bytes:
                raise InputError(f"{name} decodes to over {most_bytes:,} bytes. Segment it.")
        if sink is None:
            raise InputError(f"{name} holds no audio. Replace the file.")
        if container != "mp3" and stream.duration:  # an MP3's may be a guess
            check_length(name, float(stream.duration * stream.time_base), sink.frames / sizes[0])


def check_length(name: str, stated: float, found: float) -> None:
    """Both are in seconds. A lossy format's header may count a few frames of padding."""
    if stated - found > 0.15:
        raise InputError(
            f"{name} is truncated or damaged: its header says {stated:.2f} s, and it holds "
            f"{found:.2f} s. Replace it with an intact file."
        )


def _frames(packets: Iterator[Any]) -> Iterator[Any]:
    for packet in packets:
        try:
            yield from packet.decode()
        except ValueError:  # where files were joined, a tag spoils one frame
            if not bytes(packet).startswith((b"ID3", b"TAG", b"APETAG")):
                raise


def _as_floats(frames: Iterator[Any]) -> Iterator[Any]:
    """With the rate and channels of the first, as joined files may differ in those."""
    import av

    first = kind = resampler = None
    for frame in frames:
        if kind != (now := (frame.layout.name, frame.sample_rate, frame.format.name)):
            yield from resampler.resample(None) if resampler else ()
            first, kind = first or (frame.layout, frame.sample_rate), now
            resampler = av.AudioResampler("fltp", *first)
        assert resampler
        yield from resampler.resample(frame)
    yield from resampler.resample(None) if resampler else ()


@contextmanager
def _demuxing(source: Source, container: str, name: str) -> Iterator[tuple[Any, Iterator[Any]]]:
    import av

    try:
        with from_start(source) as file, ExitStack() as stack:
            # Given an open file and its format, FFmpeg follows no playlist or URL.
            opened = av.open(file, "r", format=container)
            streams = stack.enter_context(opened).streams.audio
            if not streams:
                raise InputError(f"{name} holds no audio. Replace the file.")
            yield streams[0], opened.demux(streams[0])
    except av.FFmpegError as error:
        kind = "M4A" if container == "mp4" else container.upper()
        raise InputError(
            f"Cannot read {name} as {kind} ({error.strerror}). Replace it with an intact file."
        ) from None


@contextmanager
def from_start(source: Source) -> Iterator[IO[bytes]]:
    """libsndfile keeps its place in a file that is open already."""
    if isinstance(source, str):
        with open(source, "rb") as content:  # noqa: PTH123
            yield content
        return
    place, _ = source.tell(), source.seek(0)
    try:
        yield source
    finally:
        source.seek(place)
