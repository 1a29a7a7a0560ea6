"""Turn audio files into text with a trained speech model."""

import json
import logging
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from steadytrain.cli.model_options import OVERRIDE, load_with_options
from steadytrain.cli.options import as_overrides, path_argument
from steadytrain.errors import InputError, abridge, printable

if TYPE_CHECKING:
    from steadytrain.recipe import Word

log = logging.getLogger(__name__)

_KEYS = {"device": "trainer.device"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run", type=path_argument, metavar="RUN", help="a run, checkpoint or export"
    )
    parser.add_argument("audio", nargs="+", metavar="AUDIO", help="files of any length, or folders")
    parser.add_argument("--json", action="store_true", help='print JSON lines: {"path", "text"}')
    parser.add_argument("--timestamps", action="store_true", help="give each word's start and end")
    parser.add_argument("--device", help="auto, cpu, cuda or cuda:N")


def run(args: Namespace) -> int:
    import torch

    overrides = [a for a in args.audio if OVERRIDE.match(a) and not os.path.lexists(a)]
    trained = load_with_options(args, "transcribe", [*overrides, *as_overrides(args, _KEYS)])
    paths = [path for a in args.audio if a not in overrides for path in _audio_files(a)]
    if not paths:
        raise InputError("Give the audio files or folders to transcribe.")
    # So that an error in the model or the language model is reported once, not for each file.
    trained.words(torch.arange(1600).sin(), 16_000)
    status = 0
    for path in paths:
        try:
            words = trained.words(path)
        except InputError as error:  # one bad file should not stop the others
            log.error("%s", error)
            status = error.exit_status
            continue
        print(printable(_shown(path, words, args)), flush=True)
    return status


def _audio_files(argument: str) -> list[str]:
    from steadytrain.data.audio.reading import AUDIO_SUFFIXES

    if not os.path.isdir(argument):  # noqa: PTH112 (it never raises)
        return [argument]
    names = sorted(file.relative_to(argument) for file in Path(argument).glob("**/*"))
    names = [name for name in names if not any(part[0] == "." for part in name.parts)]
    audio = [name for name in names if name.suffix.lower() in AUDIO_SUFFIXES]
    if not audio:
        raise InputError(f"{argument} holds no file that ends in {', '.join(AUDIO_SUFFIXES)}.")
    others = sorted(str(name) for name in set(names) - set(audio) if Path(argument, name).is_file())
    if others:
        log.info("Skipping files in %s that are not audio: %s", argument, abridge(others))
    return [os.path.join(argument, name) for name in audio]  # noqa: PTH118 (it keeps a ./)


def _shown(path: str, words: "list[Word]", args: Namespace) -> str:
    text = " ".join(word.text for word in words)
    if args.json:
        times = {"words": [word._asdict() for word in words]} if args.timestamps else {}
        return json.dumps({"path": path, "text": text} | times)
    lines = [f"  {word.start:8.2f} {word.end:8.2f}  {word.text}" for word in words]
    return "\n".join([f"{path}\t{text}", *(lines if args.timestamps else [])])
