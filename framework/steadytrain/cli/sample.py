"""Generate images with a trained diffusion model."""

import logging
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

from steadytrain.errors import InputError
from steadytrain.reporting.logs import printable

log = logging.getLogger(__name__)

_KEYS = {
    "guidance": "sampling.guidance",
    "guidance_below": "sampling.guidance_below",
    "steps": "sampling.steps",
    "sampler": "sampling.sampler",
    "seed": "seed",
    "device": "trainer.device",
    "vae": "vae.pretrained",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Options that you leave out take the run's values."
    parser.add_argument("run", type=Path, metavar="RUN", help="a run, checkpoint or export")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="gets DIR/<class>/*.png"
    )
    parser.add_argument("--per-class", type=int, default=8, metavar="N", help="8 by default")
    parser.add_argument("--guidance", type=float, metavar="G", help="1 is unguided")
    parser.add_argument("--guidance-below", type=float, metavar="T", help="1000 guides all steps")
    parser.add_argument("--steps", type=int, metavar="N", help="steps of the sampler")
    parser.add_argument("--sampler", help="multistep, ode or ddim")
    parser.add_argument("--seed", type=int, metavar="N", help="picks the noise")
    parser.add_argument("--device", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--vae", metavar="DIR", help="where a latent model's VAE has moved to")


def run(args: Namespace) -> int:
    from steadytrain.training.trained import load

    if args.per_class < 1:
        raise InputError(f"--per-class {args.per_class} is not valid: it should be 1 or more.")
    given = {key: getattr(args, option) for option, key in _KEYS.items()}
    trained = load(args.run, *(f"{key}={v}" for key, v in given.items() if v is not None))
    written = Counter[str]()
    try:
        for name, picture in trained.each_sample(args.per_class):
            if name == ".." or Path(name).name != name:
                raise InputError(f"The model's class '{name}' cannot be the name of a folder.")
            (args.out / name).mkdir(parents=True, exist_ok=True)
            picture.save(args.out / name / f"{written[name]:04d}.png")
            written[name] += 1
    except OSError as error:
        raise InputError(f"Cannot write to {args.out}: {error.strerror}. Mend --out.") from None
    if others := len(list(args.out.glob("*/*.png"))) - written.total():
        log.warning("%s also holds %d images from before.", args.out, others)
    print(printable(f"Wrote {written.total()} files under {args.out}"))
    return 0
