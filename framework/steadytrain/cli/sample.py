"""Generate images or speech with a trained diffusion model."""

import itertools
import logging
import os
import re
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from steadytrain.cli.model_options import load_with_options
from steadytrain.cli.options import add_force, as_overrides, path_argument
from steadytrain.errors import InputError, printable
from steadytrain.outputs import Outputs
from steadytrain.paths import is_within

if TYPE_CHECKING:
    from PIL.Image import Image

    from steadytrain.inference.trained_model import TrainedModel

log = logging.getLogger(__name__)

_PER_CLASS, _LONGEST_STEM = 8, 50
_KEYS = {"seed": "seed", "device": "trainer.device"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run", type=path_argument, metavar="RUN", help="a run, checkpoint or export"
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for eval")
    parser.add_argument(
        "--out",
        type=path_argument,
        required=True,
        metavar="DIR",
        help="gets <class>/*.png, or *.wav",
    )
    parser.add_argument(
        "--per-class", type=int, metavar="N", help=f"images; {_PER_CLASS} by default"
    )
    parser.add_argument(
        "--text", action="append", help="for a speech model to say; may be repeated"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="picks the noise")
    parser.add_argument("--device", help="auto, cpu, cuda or cuda:N")
    add_force(parser)


def run(args: Namespace) -> int:
    from steadytrain.inference.trained_model import MOST_PER_CLASS

    if args.per_class is not None and not 1 <= args.per_class <= MOST_PER_CLASS:
        raise InputError(
            f"--per-class {args.per_class} is not valid: it should be 1 or more, and at "
            f"most {MOST_PER_CLASS:,}."
        )
    if args.per_class and args.text:
        raise InputError("--per-class is for images. For another voice, give another --seed.")
    trained = load_with_options(args, "sample", [*args.overrides, *as_overrides(args, _KEYS)])
    try:
        if args.text:
            _write_speech(trained, args.text, args.out)
        else:
            _write_images(trained, args.per_class or _PER_CLASS, args.out, args.force)
    except OSError as error:
        raise InputError(f"Cannot write to {args.out}: {error.strerror}. Fix --out.") from None
    return 0


def _write_images(trained: "TrainedModel", per_class: int, out: Path, force: bool) -> None:
    from steadytrain.store import pictures

    def generated() -> Iterator[tuple[Path, "Image"]]:
        counts = Counter[str]()
        for name, picture in trained.each_sample(per_class):
            if name == ".." or Path(name).name != name:
                raise InputError(f"The model's class '{name}' cannot be the name of a folder.")
            yield out / name / f"{counts[name]:04d}.png", picture
            counts[name] += 1

    outputs, before = Outputs(trained.input_paths(), force), set(out.glob("*/*.png"))
    at_risk = (file for file in before if file.stem.isdecimal() and int(file.stem) < per_class)
    if force:
        at_risk = (file for file in at_risk if any(is_within(file, p) for p in outputs.inputs))
    if not all(map(pictures.is_marked, at_risk)):
        # Generate without writing first, so that a refusal leaves the folder as it was.
        for path, picture in generated():
            outputs.check(path, partial(pictures.is_own, picture))
    written = 0
    for path, picture in generated():
        pictures.save_marked(picture, path)
        before.discard(path)
        written += 1
    if before:
        log.warning("%s also holds %d images from before.", out, len(before))
    print(printable(f"Wrote {written} files under {out}"))


def _write_speech(trained: "TrainedModel", texts: list[str], out: Path) -> None:
    """Each file is named after its text, and replaces none."""
    for text in texts:
        speech = trained.speak(text)
        stem = "-".join(re.findall(r"\w+", text))[:_LONGEST_STEM] or "speech"
        names = (f"{stem}.wav" if n == 1 else f"{stem}-{n}.wav" for n in itertools.count(1))
        path = next(out / name for name in names if not os.path.lexists(out / name))
        out.mkdir(parents=True, exist_ok=True)
        speech.save(path)
        print(printable(f"Wrote {path}"), flush=True)
