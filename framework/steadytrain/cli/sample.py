"""Generate images or speech with a trained diffusion model."""

import itertools
import logging
import os
import re
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from steadytrain._util.outputs import Outputs
from steadytrain._util.paths import is_within
from steadytrain.cli.model_options import load_with_options
from steadytrain.cli.options import add_force, as_overrides, path_argument, writing_to
from steadytrain.errors import InputError, printable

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
        help="gets <class>/*.png, or a file named after each prompt or text",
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
    from steadytrain.recipe import PromptSampler, Sampler

    if args.per_class is not None and not 1 <= args.per_class <= MOST_PER_CLASS:
        raise InputError(
            f"--per-class {args.per_class} is not valid: it should be 1 or more, and at "
            f"most {MOST_PER_CLASS:,}."
        )
    if args.per_class and args.text:
        raise InputError("--per-class is for images. For another voice, give another --seed.")
    trained = load_with_options(args, "sample", [*args.overrides, *as_overrides(args, _KEYS)])
    prompts, classes = args.lists["--prompt"], args.lists["--class"]
    if sum(map(bool, [prompts, args.text, classes or args.per_class])) > 1:
        raise InputError("Give only one of --prompt, --text, and --class or --per-class.")
    has_no_classes = not (classes or args.per_class or isinstance(trained.recipe, Sampler))
    with writing_to(args.out):
        if args.text:
            for text in args.text:
                _write_named(trained.speak(text).save, text, args.out / "speech.wav")
        elif prompts or (has_no_classes and isinstance(trained.recipe, PromptSampler)):
            for prompt, picture in trained.each_generated(prompts):
                _write_named(picture.save, prompt, args.out / "image.png")
        else:
            _write_classes(trained, args.per_class or _PER_CLASS, classes, args.out, args.force)
    return 0


def _write_classes(
    trained: "TrainedModel", per_class: int, classes: list[str], out: Path, force: bool
) -> None:
    from steadytrain.inference import pictures

    def generated() -> Iterator[tuple[Path, "Image"]]:
        counts = Counter[str]()
        for name, picture in trained.each_sample(per_class, list(dict.fromkeys(classes))):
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


def _write_named(save: Callable[[Path], None], text: str, fallback: Path) -> None:
    """In the folder of `fallback`, named after the text. It replaces no file."""
    stem = "-".join(re.findall(r"\w+", text))[:_LONGEST_STEM] or fallback.stem
    paths = (fallback.with_stem(stem if n == 1 else f"{stem}-{n}") for n in itertools.count(1))
    path = next(path for path in paths if not os.path.lexists(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    save(path)
    print(printable(f"Wrote {path}"), flush=True)
