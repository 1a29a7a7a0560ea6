"""M4A, which libsndfile does not read."""

import functools
import mmap
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import soundfile

from steadytrain.errors import InputError, import_extra

SUFFIXES = (".m4a", ".m4b", ".mp4")


def decoded(path: Path) -> mmap.mmap:
    """As a sound file. It is a temporary one on disk, as a recording may not fit in memory."""
    av, status = import_extra("av", "m4a", f"Reading {path}"), path.stat()
    try:
        samples = _decode(av, path.absolute(), (status.st_size, status.st_mtime_ns))
    except av.FFmpegError as error:
        raise InputError(
            f"Cannot read {path} as M4A ({error.strerror}). Replace it with an intact file."
        ) from None
    return mmap.mmap(samples.fileno(), 0, access=mmap.ACCESS_READ)  # with a position of its own


@functools.lru_cache(maxsize=2)  # a manifest's segments of one recording follow each other
def _decode(av: Any, path: Path, stamp: tuple[int, int]) -> IO[bytes]:
    samples, sink = tempfile.TemporaryFile(), None  # noqa: SIM115 (closed when the cache drops it)
    with ExitStack() as stack:
        # Told the format, FFmpeg follows no playlist to another file or a URL.
        container = stack.enter_context(av.open(stack.enter_context(path.open("rb")), format="mp4"))
        to_float = av.AudioResampler("fltp")
        for frame in container.decode(audio=0) if container.streams.audio else ():
            for part in to_float.resample(frame):
                block = part.to_ndarray().T
                if sink is None:
                    sizes = part.sample_rate, block.shape[1]
                    sink = soundfile.SoundFile(samples, "w", *sizes, "FLOAT", format="W64")
                    stack.enter_context(sink)
                sink.write(block)
    if sink is None:
        raise InputError(f"{path} holds no audio. Replace the file.")
    samples.flush()
    return samples
