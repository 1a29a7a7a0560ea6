"""A Kaldi data folder: wav.scp and text, and perhaps segments, utt2spk and utt2lang."""

from collections.abc import Generator, Iterator
from pathlib import Path

from steadytrain._util.text import numbered_lines
from steadytrain.batching.problems import Problem, bad_row
from steadytrain.data.formats.speech.times import seconds
from steadytrain.data.speech.utterances import Listed
from steadytrain.errors import InputError

FILES = ("wav.scp", "text", "segments", "utt2spk", "utt2lang")
_Table = dict[str, tuple[int, str]]


def kaldi_file(folder: Path, name: str) -> Path | None:
    return next((p for end in ("", ".gz") if (p := folder / f"{name}{end}").is_file()), None)


def read_kaldi(folder: Path, needs_text: bool = True) -> Iterator[Listed | Problem]:
    scp, text, segments, speakers, languages = (kaldi_file(folder, name) for name in FILES)
    if text is None and needs_text:
        raise InputError(f"{folder} has no file named text. Add the transcripts.")
    texts, speaker_of = (yield from _table(text)), (yield from _table(speakers))
    recordings, language_of = (yield from _table(scp)), (yield from _table(languages))
    audio = (yield from _table(segments)) if segments else recordings
    for name, (number, value) in audio.items():
        source = f"{segments or scp}:{number}"
        if name not in texts and needs_text:
            yield bad_row(source, f"{text} has no transcript for {name}. Add it.")
            continue
        row = Listed(
            source, name, value, texts.pop(name, (0, ""))[1], speaker_of.get(name, (0, ""))[1]
        )._replace(language=language_of.get(name, (0, ""))[1])
        try:
            yield _segment(row, recordings) if segments else row
        except ValueError as error:
            yield bad_row(source, str(error))
    for name, (number, _) in texts.items():
        yield bad_row(f"{text}:{number}", f"{segments or scp} has no audio for {name}. Add it.")


def _segment(row: Listed, recordings: _Table) -> Listed:
    fields = row.audio.split()
    if len(fields) not in (3, 4):
        raise ValueError("write: UTTERANCE RECORDING START END.")
    recording, first, last, *channel = fields
    if recording not in recordings:
        raise ValueError(f"wav.scp has no recording {recording}. Add it.")
    start = seconds(first, "start") or 0.0
    end = None if last.rstrip("0").rstrip(".,") == "-1" else seconds(last, "end")
    if end is not None and end <= start:
        raise ValueError(f"it ends at {end:g} s, which is not after its start at {start:g} s.")
    if channel and not channel[0].isdecimal():
        raise ValueError(f"the channel should be a number, not {channel[0]}.")
    return row._replace(
        audio=recordings[recording][1],
        offset=start,
        duration=end and end - start,
        extent="seconds",
        channel=int(channel[0][:4]) if channel else None,
    )


def _table(path: Path | None) -> Generator[Problem, None, _Table]:
    table: _Table = {}
    for number, line in numbered_lines(path) if path else ():
        key, *value = line.strip().split(maxsplit=1)
        if key in table:
            message = f"{key} is also on line {table[key][0]}. Give each line its own id."
            yield Problem(f"{path}:{number}", "duplicate_id", message, refuses=True)
        else:
            table[key] = number, "".join(value)
    return table
