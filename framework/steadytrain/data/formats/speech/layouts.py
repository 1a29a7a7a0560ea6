"""Find a split's manifest in a folder, and detect a manifest's format from its content."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path, PurePosixPath

from steadytrain._util.text import decode_together, numbered_lines
from steadytrain.batching.dataset import SplitName
from steadytrain.batching.problems import Problem
from steadytrain.data.audio.reading import AUDIO
from steadytrain.data.formats.patterns import is_pattern
from steadytrain.data.formats.shards.finding import Finder, Shards, is_parquet, is_shard, shards_in
from steadytrain.data.formats.shards.rows import ShardRows
from steadytrain.data.formats.speech import headerless, kaldi, nemo_tars
from steadytrain.data.formats.speech.lhotse import read_lhotse
from steadytrain.data.formats.speech.manifests import read_manifest, speech_roles
from steadytrain.data.formats.speech.sources import Sources, audio_locator
from steadytrain.data.formats.split_names import split_named, splits_named_in
from steadytrain.data.formats.tables.json_rows import Row, is_json, json_rows
from steadytrain.data.formats.tables.reading import own_rows, table_rows
from steadytrain.data.speech.config import SpeechDataConfig
from steadytrain.data.speech.utterances import Listed
from steadytrain.errors import AmbiguousTableError, InputError, abridge

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt", ".manifest")
_LISTING_FOLDERS = ("data", "etc", "manifests", "librispeech")
_USUAL_NAMES = ("cuts", "metadata", "manifest", nemo_tars.MANIFEST)
_MOST_SNIFFED = 200
LIBRISPEECH_SUFFIX = ".trans.txt"
SPHINX_SUFFIXES = (".fileids", ".transcription")
_TRANSCRIPT = re.compile(r"(?P<text>.*)\((?P<id>[^()]*)\)")


def find_listings(
    paths: Path | str | Sequence[Path | str],
    split: SplitName,
    required: bool,
    config: SpeechDataConfig,
) -> list[tuple[int, Path | Shards]]:
    """Each with the number of the path that it comes from."""
    finder = Finder(
        AUDIO,
        lambda path, required: _find_plain(path, split, required, config),
        lambda folder: _has_plain_corpus(folder, config),
        bool(config.reader),
    )
    return finder.find(paths, split, required)


def read_listing(path: Path | Shards, config: SpeechDataConfig) -> Iterator[Listed | Problem]:
    if isinstance(path, Shards):
        return _read_shards(path, config)
    name = path.name.removesuffix(".gz")
    if config.reader:
        return read_manifest(
            own_rows(config.reader, path, '{"audio": "a.wav", "text": "hello"}'), config
        )
    folder = path.parent if name in kaldi.FILES else path
    if folder.is_dir() and kaldi.kaldi_file(folder, "wav.scp"):
        return kaldi.read_kaldi(folder, config.needs_text)
    if path.is_dir() or name.endswith(LIBRISPEECH_SUFFIX):
        return read_librispeech(path)
    if path.suffix in SPHINX_SUFFIXES:
        return read_sphinx(path)
    if is_json(path):
        rows = json_rows(path)
        first = next(rows, None)
        values = {} if not first or isinstance(first, Problem) else first[1]
        table: Iterator[Row | Problem] = chain([first] if first else [], rows)
        if tars := nemo_tars.tars_of(path, values, config):
            table = nemo_tars.with_members(table, tars, config)
        cuts = read_lhotse(path, values)
        return cuts or read_manifest(table, config, name.startswith("metadata."))
    labels = None
    if name.endswith(headerless.FAIRSEQ_SUFFIXES):
        labels, path = path, path.with_name(name).with_suffix(".tsv")
    if delimited := table_rows(path, speech_roles(config), audio_locator(path, config)):
        return read_manifest(delimited, config, name.startswith("metadata."))
    if labels := labels or headerless.fairseq_labels(path):
        return headerless.read_fairseq(path, labels)
    return headerless.read_headerless(path, config.needs_text)


def _read_shards(shards: Shards, config: SpeechDataConfig) -> Iterator[Listed | Problem]:
    if manifests := nemo_tars.manifests_of(shards):
        listed = chain.from_iterable(map(json_rows, manifests))
        return read_manifest(nemo_tars.with_members(listed, shards.files, config), config)
    roles = speech_roles(config)
    rows = ShardRows(AUDIO, roles["audio"], roles["text"], config).of(shards)
    has_folders = shards.path.name.startswith("metadata.") or not is_parquet(shards.path)
    return read_manifest(rows, config, splits_by_folder=has_folders)


def is_manifest(path: Path) -> bool:
    """Or shards, as opposed to an audio file or a folder of them."""
    name = path.name.lower().removesuffix(".gz")
    if path.is_dir():
        shards = (shard for shard in shards_in(path, AUDIO) if shard.stem != "metadata")
        return bool(kaldi.kaldi_file(path, "wav.scp")) or any(shards)
    if is_pattern(path) and not name.endswith(AUDIO.suffixes):
        return True
    suffixes = (*TABLE_SUFFIXES, *SPHINX_SUFFIXES, *headerless.FAIRSEQ_SUFFIXES)
    return path.exists() and (name.endswith(suffixes) or name in kaldi.FILES or is_shard(path))


def _has_plain_corpus(folder: Path, config: SpeechDataConfig) -> bool:
    """A table beside shards often only describes them, so one of its audio files has to exist."""
    listings = [folder] if _is_listing_folder(folder) else _candidates(folder, config, depth=2)
    for listing in (found for found in listings if not found.name.startswith(nemo_tars.MANIFEST)):
        with suppress(InputError):
            rows, sources = islice(read_listing(listing, config), 20), Sources(listing, config)
            found = (sources.find(r) for r in rows if isinstance(r, Listed) and not r.stored)
            if any(not isinstance(each, Problem) or each.kind != "missing" for each in found):
                return True
    return False


def _find_plain(
    path: Path, split: SplitName, required: bool, config: SpeechDataConfig
) -> Path | None:
    """None if a folder lacks a split that is not required."""
    if not path.exists():
        raise InputError(f"There is no {path}. Fix the path of the {split} data.")
    if config.reader or not path.is_dir() or _is_listing_folder(path):
        return path if required else None
    listings = {found: found.relative_to(path) for found in _candidates(path, config, depth=2)}
    fitting = [found for found, name in listings.items() if splits_named_in(str(name)) == {split}]
    if required and not fitting:
        fitting = [found for found, name in listings.items() if not splits_named_in(str(name))]
    if len(fitting) > 1:
        stems = {found: found.name.partition(".")[0] for found in fitting}
        plain = [f for f, stem in stems.items() if split_named(stem) or stem in _USUAL_NAMES]
        plain = plain or [found for found, stem in stems.items() if "supervisions" not in stem]
        if len(plain) != 1:
            raise InputError(
                f"Set data.{split} to one of these, or to a list [A,B]: "
                f"{abridge(map(str, fitting), 20)}."
            )
        log.info("Reading %s, one of %d candidate manifests", plain[0], len(fitting))
        fitting = plain
    if required and not fitting:
        others = (
            f"It holds {abridge(map(str, listings), 20)}" if listings else "Its layout is unknown"
        )
        raise InputError(
            f"Found no {split} data in {path}. {others}. Set data.{split} to a table with audio "
            "and text columns, to Parquet or tar shards, or to a Kaldi, LibriSpeech or Sphinx "
            "folder."
        )
    return fitting[0] if fitting else None


def _is_listing_folder(folder: Path) -> bool:
    return bool(kaldi.kaldi_file(folder, "wav.scp") or any(transcript_files(folder)))


def _candidates(folder: Path, config: SpeechDataConfig, depth: int) -> Iterator[Path]:
    children = sorted(folder.glob("[!.]*"))
    tables = [c for c in children if c.name.lower().removesuffix(".gz").endswith(TABLE_SUFFIXES)]
    tables.sort(key=lambda table: not _has_telling_name(table))
    yield from (table for table in tables[:_MOST_SNIFFED] if _is_listing(table, config))
    yield from (child for child in children if child.suffix == SPHINX_SUFFIXES[0])
    for child in children if depth else ():
        is_likely = splits_named_in(child.name) or child.name.lower() in _LISTING_FOLDERS
        if (is_likely or folder.name == "data") and child.is_dir():
            yield from (
                [child] if _is_listing_folder(child) else _candidates(child, config, depth - 1)
            )


def _has_telling_name(table: Path) -> bool:
    stem = table.name.lower().partition(".")[0]
    return bool(split_named(stem)) or stem in _USUAL_NAMES


def _is_listing(table: Path, config: SpeechDataConfig) -> bool:
    if not table.is_file() or "recordings" in table.name:  # Lhotse's go with their supervisions
        return False
    if _has_telling_name(table) and ".txt" not in table.suffixes:
        return True  # if it is broken, reading it will say how
    try:
        return any(isinstance(row, Listed) for row in islice(read_listing(table, config), 20))
    except InputError as error:
        return isinstance(error, AmbiguousTableError)


def transcript_files(folder: Path) -> Iterator[Path]:
    """`folder` is a subset, a speaker or a chapter. Subsets nested inside it are not searched."""
    for depth in ("", "*/", "*/*/"):
        for file in folder.glob(f"{depth}[!.]*{LIBRISPEECH_SUFFIX}"):
            if not splits_named_in(str(file.parent.relative_to(folder))):
                yield file


def read_librispeech(path: Path) -> Iterator[Listed]:
    """LibriSpeech has SPEAKER/CHAPTER/*.trans.txt, each beside its audio."""
    decode_together(files := sorted(transcript_files(path)) if path.is_dir() else [path])
    for file in files:
        folder = file.parent.absolute()
        for number, line in numbered_lines(file):
            name, *text = line.split(maxsplit=1)
            speaker = name.partition("-")[0]
            yield Listed(f"{file}:{number}", name, f"{folder}/{name}", "".join(text), speaker)


def read_sphinx(listing: Path) -> Iterator[Listed]:
    """`listing` is etc/NAME_SPLIT.fileids or etc/NAME_SPLIT.transcription, beside wav/."""
    fileids, transcription = (listing.with_suffix(suffix) for suffix in SPHINX_SUFFIXES)
    names, transcripts = list(numbered_lines(fileids)), list(numbered_lines(transcription))
    if len(names) != len(transcripts):
        raise InputError(
            f"{fileids} lists {len(names)} files, but {transcription} has {len(transcripts)} "
            "transcripts. They must match line by line."
        )
    for (number, written), (text_number, line) in zip(names, transcripts, strict=True):
        name = PurePosixPath(written.strip().replace("\\", "/"))
        match = _TRANSCRIPT.fullmatch(line.strip())
        if not match or PurePosixPath(match["id"].strip()).name.lower() != name.name.lower():
            raise InputError(
                f"{transcription}:{text_number}: the line should end with ({name.name}), to match "
                f"{fileids}:{number}."
            )
        text = re.sub(r"</?s>", " ", match["text"], flags=re.IGNORECASE)
        yield Listed(f"{fileids}:{number}", name.name, f"wav/{name}", text, name.parent.name)
