"""Turn audio files into text with a trained speech model."""

import json
import logging
import os
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from steadytrain._util.paths import local_path
from steadytrain.cli.model_options import OVERRIDE, load_with_options
from steadytrain.cli.options import (
    RUN_OR_HUB_NAME,
    add_force,
    as_overrides,
    path_argument,
    writing_to,
)
from steadytrain.errors import InputError, printable

if TYPE_CHECKING:
    from steadytrain.inference.audio_inputs import AudioInput
    from steadytrain.recipe_extras import Word

log = logging.getLogger(__name__)

_KEYS = {"device": "trainer.device"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=path_argument, metavar="RUN", help=RUN_OR_HUB_NAME)
    parser.add_argument(
        "audio", nargs="+", metavar="AUDIO", help="files of any length, folders, or manifests"
    )
    parser.add_argument("--json", action="store_true", help='print JSON lines: {"path", "text"}')
    parser.add_argument("--timestamps", action="store_true", help="give each word's start and end")
    parser.add_argument("--format", metavar="srt|vtt", help="write subtitles")
    parser.add_argument("--out", metavar="DIR", help="gets a subtitle file for each audio file")
    parser.add_argument("--device", help="auto, cpu, cuda or cuda:N")
    add_force(parser)


def run(args: Namespace) -> int:
    import torch

    from steadytrain._util.files import write_text
    from steadytrain.config.overrides import key_of
    from steadytrain.inference.audio_inputs import audio_inputs
    from steadytrain.inference.subtitles import subtitles

    overrides = [a for a in args.audio if OVERRIDE.match(a) and not os.path.lexists(a)]
    trained = load_with_options(args, [*overrides, *as_overrides(args, _KEYS)])
    given = [argument for argument in args.audio if argument not in overrides]
    trained.config.data.forget_corpus(map(Path, given), list(map(key_of, overrides)))
    if not (inputs := [each for a in given for each in audio_inputs(a, trained.config.data)]):
        raise InputError("Give the audio files, folders or manifests to transcribe.")
    file_format = args.format
    files = _subtitle_files(args, inputs, file_format, trained.input_paths())
    if len(inputs) > 1:  # so that a fault of the model or the language model is reported once
        trained.words(torch.arange(1600).sin(), 16_000)
    status = 0
    for audio, file in zip(inputs, files, strict=True):
        try:
            words = audio.words(trained)
        except InputError as error:  # one bad file should not stop the others
            log.error("%s", error)
            status = error.exit_status
            continue
        if file_format is None:
            print(printable(_shown(audio, words, args)), flush=True)
        elif file is None:
            print(printable(subtitles(words, file_format)), end="")
        else:
            with writing_to(file.parent):
                file.parent.mkdir(parents=True, exist_ok=True)
                write_text(printable(subtitles(words, file_format)), file)
            print(printable(f"Wrote {file}"), flush=True)
    return status


def _subtitle_files(
    args: Namespace, inputs: "list[AudioInput]", file_format: str | None, model_files: list[Path]
) -> list[Path | None]:
    """For each input. None stands for the terminal."""
    from steadytrain._util.outputs import Outputs
    from steadytrain.inference.subtitles import FORMATS

    out = args.out
    if file_format not in (None, *FORMATS) or (out and not file_format):
        raise InputError("For subtitles, give --format srt or --format vtt.")
    if file_format and (args.json or args.timestamps):
        raise InputError("Give --format without --json and --timestamps.")
    if file_format and not out and len(inputs) > 1:
        raise InputError("Each audio file gets a subtitle file. Add --out DIR.")
    if not out:
        return [None] * len(inputs)
    if out.endswith((".srt", ".vtt")) and not Path(out).is_dir():
        raise InputError("--out takes a folder. For one file, leave it out and redirect with >.")
    files = [local_path(out) / f"{audio.name}.{file_format}" for audio in inputs]
    file, count = Counter(files).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"{count} inputs would be written to {file}. Rename them, or give their ids."
        )
    outputs = Outputs([*model_files, *(Path(audio.path) for audio in inputs)], args.force)
    for file in files:  # subtitles are often corrected by hand, so none counts as ours
        outputs.check(file, clash=f"{file} exists")
    return [*files]


def _shown(audio: "AudioInput", words: "list[Word]", args: Namespace) -> str:
    text = " ".join(word.text for word in words)
    if args.json:
        times = {"words": [word._asdict() for word in words]} if args.timestamps else {}
        return json.dumps(audio.as_manifest_row() | {"text": text} | times)
    lines = [f"  {word.start:8.2f} {word.end:8.2f}  {word.text}" for word in words]
    name = audio.row.id if audio.row else audio.path
    return "\n".join([f"{name}\t{text}", *(lines if args.timestamps else [])])
