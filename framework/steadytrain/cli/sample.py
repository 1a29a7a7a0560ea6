"""Generate images, speech or other media with a trained model."""

import itertools
import logging
import os
import re
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from steadytrain.cli.model_options import load_with_options
from steadytrain.cli.options import add_force, as_overrides, path_argument, writing_to
from steadytrain.errors import InputError, printable

if TYPE_CHECKING:
    from steadytrain.inference.trained_model import TrainedModel
    from steadytrain.recipe_extras import Output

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
        help="gets CLASS/0000.png and so on, or a file named after each prompt or text",
    )
    parser.add_argument(
        "--per-class", type=int, metavar="N", help=f"images; {_PER_CLASS} by default"
    )
    parser.add_argument(
        "--text", action="append", help="for a speech model to say; may be repeated"
    )
    parser.add_argument("--prompt", action="append", metavar="TEXT", help="may be repeated")
    parser.add_argument(
        "--class",
        action="append",
        dest="classes",
        metavar="NAME",
        help="only this; may be repeated",
    )
    parser.set_defaults(prompt=[], classes=[])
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
    prompts, classes = args.prompt, args.classes
    if sum(map(bool, [prompts, args.text, classes or args.per_class])) > 1:
        raise InputError("Give only one of --prompt, --text, and --class or --per-class.")
    trained = load_with_options(args, [*args.overrides, *as_overrides(args, _KEYS)])
    has_no_classes = not (classes or args.per_class or trained.recipe.has("sample"))
    with writing_to(args.out):
        if args.text:
            for text in args.text:
                _write_named(trained.speak(text), text, args.out)
        elif prompts or (has_no_classes and trained.recipe.has("generate")):
            for prompt, output in trained.each_generated(prompts):
                _write_named(output, prompt, args.out)
        else:
            _write_classes(trained, args.per_class or _PER_CLASS, classes, args.out, args.force)
    return 0


def _write_classes(
    trained: "TrainedModel", per_class: int, classes: list[str], out: Path, force: bool
) -> None:
    from steadytrain._util.files import replacing
    from steadytrain._util.outputs import OutputFolder, Outputs

    folder = OutputFolder(out, Outputs(trained.input_paths(), force))
    before = {file for file in out.glob("*/*.*") if file.stem.isdecimal()}
    for file in sorted(before):  # first, so that a refusal leaves the folder as it was
        if int(file.stem) < per_class and file.parent.name in (classes or [file.parent.name]):
            folder.check(file)
    counts = Counter[str]()
    try:
        for name, output in trained.each_sample(per_class, list(dict.fromkeys(classes))):
            if name == ".." or Path(name).name != name:
                raise InputError(f"The model's class '{name}' cannot be the name of a folder.")
            folder.check(file := out / name / f"{counts[name]:04d}{_suffix(output)}")
            file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file, syncs=False) as draft:
                output.save(draft)
            folder.note(file)
            before.discard(file)
            counts[name] += 1
    finally:
        folder.write_listing()
    if before:
        log.warning("%s also holds %d files from before.", out, len(before))
    print(printable(f"Wrote {counts.total()} files under {out}"))


def _write_named(output: "Output", text: str, out: Path) -> None:
    """The file is named after the text, and replaces no other."""
    stem = "-".join(re.findall(r"\w+", text))[:_LONGEST_STEM] or "sample"
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    paths = (out / f"{name}{_suffix(output)}" for name in names)
    path = next(path for path in paths if not os.path.lexists(path))
    out.mkdir(parents=True, exist_ok=True)
    output.save(path)
    print(printable(f"Wrote {path}"), flush=True)


def _suffix(output: "Output") -> str:
    return getattr(output, "suffix", ".png")  # an image has none
