"""Tables with an audio and a text column: NeMo, SpeechBrain, Common Voice, Hugging Face."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from steadytrain.batching.problems import Problem, bad_row
from steadytrain.data.formats.shards.members import Stored
from steadytrain.data.formats.speech.times import Times, find_times, refuse_unread_times, shown
from steadytrain.data.formats.tables.columns import Role, assign
from steadytrain.data.formats.tables.json_rows import Row
from steadytrain.data.formats.tables.reading import plain_columns, with_layouts
from steadytrain.data.formats.tables.split_columns import SplitColumn, find_split_column, mark_of
from steadytrain.data.speech.config import SpeechDataConfig
from steadytrain.data.speech.utterances import Listed

_AUDIO_NAMES = [
    "audiofilepath audiofilename audiofile audiopath audio wav wavpath wavfile wavfilename",
    "path filepath filename file",
    "flac mp3 clip recording speech sound url audiourl",
]
_TEXT_NAMES = [
    "text transcript transcription sentence wrd words",
    "trans label txt normalizedtext rawtext target targettext tgttext caption utterance",
]


class _Layout(NamedTuple):
    columns: dict[str, str]
    times: Times
    split: SplitColumn | None


def speech_roles(config: SpeechDataConfig) -> dict[str, Role]:
    text = Role(_TEXT_NAMES, "data.text_column", config.text_column, required=True)
    return {
        "audio": Role(_AUDIO_NAMES, "data.audio_column", config.audio_column, required=True),
        "text": text if config.needs_text else Role(_TEXT_NAMES),
        "id": Role(["id", "uttid utteranceid utt key segmentid"]),
        "speaker": Role(["speaker speakerid spkid spk clientid"]),
        "language": Role(
            ["sourcelang srclang sourcelanguage", "language lang locale languagecode"]
        ),
    }


def read_manifest(
    rows: Iterable[Row | Problem], config: SpeechDataConfig, splits_by_folder: bool = False
) -> Iterator[Listed | Problem]:
    def layout_of(source: str, values: dict[str, list[Any]]) -> _Layout:
        columns = assign(plain_columns(values), speech_roles(config), source)
        others = {name: seen for name, seen in values.items() if name not in columns.values()}
        times = find_times(source, {name: seen[0] for name, seen in others.items()})
        files = values[columns["audio"]]
        refuse_unread_times(source, times, others, files)
        if isinstance(files[0], dict):
            inner = {name: [value] for name, value in files[0].items()}
            refuse_unread_times(source, find_times(source, files[0]), inner, [])
        return _Layout(columns, times, find_split_column(others))

    for row in with_layouts(rows, config.ignore_columns, layout_of):
        if isinstance(row, Problem):
            yield row
            continue
        try:
            yield _listed(*row, splits_by_folder)
        except ValueError as error:
            yield bad_row(row[0], str(error))


def _listed(source: str, row: dict[str, Any], layout: _Layout, splits_by_folder: bool) -> Listed:
    columns, times, split = layout
    audio = row[columns["audio"]]
    if type(audio) is dict:  # Hugging Face's {"path"}, or SpeechBrain's {"file", "start", "stop"}
        if (inner := _inner_times(tuple(audio))).start or inner.end:
            times = inner._replace(duration=inner.duration or times.duration)
            row = row | {column.name: audio[column.name] for column in inner if column}
        audio = audio.get("path") or audio.get("file")
    stored = audio if type(audio) is Stored else None
    audio = stored.member.id if stored else _text(audio, "audio path")
    text = _text(row[columns["text"]], "text") if "text" in columns else ""
    if not audio:
        raise ValueError("the row names no audio file. Add the path, or remove the row.")
    start, duration, extent = times.of(row)
    name = row[columns["id"]] if "id" in columns else None
    speaker = row[columns["speaker"]] if "speaker" in columns else None
    language = row[columns["language"]] if "language" in columns else None
    if name is None or name == "":
        name = f"{audio}@{start:.10g}" if start else audio
    return Listed(
        source,
        name if name is audio else _text(name, "id"),
        audio,
        text,
        "" if speaker is None else str(speaker),
        start,
        duration,
        extent,  # type: ignore[arg-type]
        None,
        mark_of(row, split, audio if splits_by_folder else None),
        None,
        stored,
        language.strip() if type(language) is str else "",  # a number is a class of one corpus
    )


@functools.lru_cache(maxsize=100)
def _inner_times(keys: tuple[str, ...]) -> Times:
    return find_times("the audio", dict.fromkeys(keys))


def _text(value: Any, name: str) -> str:
    if type(value) is str:
        return value.strip()
    if value is None:
        raise ValueError(f"the {name} is null. Add it, or remove the row.")
    if type(value) is not int:
        raise ValueError(f"the {name} should be text in quotes, not {shown(value)}.")
    return str(value)
