"""Write a trained model as safetensors or ONNX, and check the result."""

from argparse import ArgumentParser, Namespace

from steadytrain.cli.options import add_force, path_argument
from steadytrain.errors import InputError, printable


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  steadytrain export runs/mine --out shipped --format onnx"
    parser.add_argument(
        "run", type=path_argument, metavar="RUN", help="a run folder or a checkpoint"
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as stability flags")
    parser.add_argument("--out", type=path_argument, required=True, metavar="DIR")
    parser.add_argument("--format", choices=["safetensors", "onnx"], default="safetensors")
    parser.add_argument("--precision", choices=["fp32", "fp16"], default="fp32")
    add_force(parser)


def run(args: Namespace) -> int:
    from steadytrain.inference.export import export
    from steadytrain.inference.trained_model import load

    settings = ["trainer.device=cpu", f"trainer.precision={args.precision}"]
    trained = load(args.run, *args.overrides, *settings)
    try:
        error = export(trained, args.out, args.format, args.force)
    except OSError as failure:
        raise InputError(f"Cannot write to {args.out}: {failure.strerror}. Fix --out.") from None
    print(printable(f"Wrote {args.out / 'model'}.{args.format} in {args.precision}."))
    if trained.recipe.signature():
        print(f"At each shape tried, it is within {error:.1e} of the fp32 model (relative L2).")
    return 0
