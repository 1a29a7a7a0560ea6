"""Resolve a manifest's audio field to a clip. Nothing is run or fetched without the opt-in."""

import json
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

from steadytrain.batching.problems import Problem
from steadytrain.data.audio.reading import AUDIO_SUFFIXES, Clip, import_lhotse
from steadytrain.data.cache import file_stamp
from steadytrain.data.formats.locating import Locator
from steadytrain.data.formats.speech import lhotse
from steadytrain.data.speech.config import SpeechDataConfig
from steadytrain.data.speech.utterances import Listed

_URL = re.compile(r"(https?|ftp)://", re.IGNORECASE)
_FLAC_OPTION = re.compile(r"-[cds]+|--(stdout|decode|silent|totally-silent)")
_SPH2PIPE_OPTIONS = re.compile(r"(?: -f (?:wav|rif)| -p| -c (?P<channel>[12]))*")


class Found(NamedTuple):
    recording: Clip
    """The whole recording, not only the utterance."""
    stamp: str
    """It changes when the recording does."""


def audio_locator(listing: Path, config: SpeechDataConfig) -> Locator:
    home = _home(listing)
    # Kaldi's and Lhotse's paths start at the recipe's folder, two above the manifest's.
    folders = [home, *(home / name for name in ("clips", "wavs", "wav", "audio"))]
    folders = [*filter(Path.is_dir, folders), *home.parents[:2]]
    return Locator(folders, config, [*AUDIO_SUFFIXES, *map(str.upper, AUDIO_SUFFIXES)])


def _home(listing: Path) -> Path:
    return (listing if listing.is_dir() else listing.parent).absolute()


class Sources:
    def __init__(self, listing: Path, config: SpeechDataConfig) -> None:
        home = _home(listing)
        self.locator, self._allowed = audio_locator(listing, config), config.allow_commands
        is_in_recipe = home.parent.name == "data"
        self._working_folder = config.root or (home.parents[1] if is_in_recipe else home)

    def find(self, row: Listed) -> Found | Problem:
        if row.stored:
            member = row.stored.member
            return Found(Clip(member.shard, kind="shard", recipe=member.packed()), "")
        if row.cut is None:
            return self._find(row.audio, row.source)
        import_lhotse()
        paths = []
        for audio in lhotse.audio_sources(row.cut):
            found = self._find(lhotse.as_written(audio), row.source, reads_channels=False)
            if isinstance(found, Problem):
                return found
            clip = found.recording
            command = f"cd {shlex.quote(str(clip.path))} && {clip.recipe}"
            audio |= {"type": clip.kind, "source": command if clip.recipe else clip.path}
            paths.append(clip.path)
        return Found(Clip(paths[0], kind="cut", recipe=json.dumps(row.cut)), "")

    def _find(self, written: str, source: str, reads_channels: bool = True) -> Found | Problem:
        channel = None
        if written.endswith("|") or written.startswith("pipe:"):
            command = written.removeprefix("pipe:").removesuffix("|").strip()
            direct = self._piped_file(command)
            if not direct or (direct[1] is not None and not reads_channels):
                clip = Clip(str(self._working_folder), kind="command", recipe=command)
                return self._opted_in(clip, source, f"the command '{command[:200]}'")
            written, channel = direct
        elif "://" in written and _URL.match(written) and not self.locator.is_moved(written):
            return self._opted_in(Clip(written, kind="url"), source, f"the URL {written[:200]}")
        if found := self.locator.find(written):
            return Found(Clip(found[0], 0.0, None, channel), file_stamp(*found))
        return Problem(source, "missing", self.locator.explain(written, "audio file"), True)

    def _opted_in(self, clip: Clip, source: str, what: str) -> Found | Problem:
        if not self._allowed:
            message = f"the audio comes from {what}. If you trust it, set data.allow_commands=true."
            return Problem(source, "not_allowed", message, refuses=True)
        files = filter(None, map(self.locator.find, clip.recipe.split()[1:]))
        return Found(clip, " ".join([f"{clip}", *(file_stamp(*file) for file in files)]))

    def _piped_file(self, command: str) -> tuple[str, int | None] | None:
        """The file and channel, if the command does no more than decode them."""
        try:
            program, *options, file = shlex.split(command.replace("\\", "/"))
        except ValueError:
            return None
        name = program.rpartition("/")[2]
        if name == "flac" and all(map(_FLAC_OPTION.fullmatch, options)):
            return file, None
        # If commands are allowed, run the real tool: it also reads shorten-compressed SPHERE.
        match = _SPH2PIPE_OPTIONS.fullmatch("".join(f" {option}" for option in options))
        if name == "sph2pipe" and match and not (self._allowed and shutil.which(program)):
            return file, int(match["channel"]) - 1 if match["channel"] else None
        return None
