"""M4A, which libsndfile does not read."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import soundfile

from steadytrain.errors import InputError, import_extra

SUFFIXES = (".m4a", ".m4b", ".mp4")


@contextmanager
def decoded(path: Path) -> Iterator[IO[bytes]]:
    """As a temporary file of samples, so that memory does not grow with its length."""
    av = import_extra("av", "m4a", f"Reading {path}")
    with tempfile.TemporaryFile() as samples:
        try:
            with ExitStack() as stack:
                # Told the format, FFmpeg follows no playlist to another file or a URL.
                container = stack.enter_context(
                    av.open(stack.enter_context(path.open("rb")), format="mp4")
                )
                if not container.streams.audio:
                    raise InputError(f"{path} holds no audio. Replace the file.")
                to_float, sink = av.AudioResampler("fltp"), None
                for frame in container.decode(audio=0):
                    for part in to_float.resample(frame):
                        block = part.to_ndarray().T
                        sizes = part.sample_rate, block.shape[1]
                        if sink is None:
                            sink = soundfile.SoundFile(samples, "w", *sizes, "FLOAT", format="W64")
                            stack.enter_context(sink)
                        sink.write(block)
        except av.FFmpegError as error:
            raise InputError(
                f"Cannot read {path} as M4A ({error.strerror}). Replace it with an intact file."
            ) from None
        samples.seek(0)
        yield samples
